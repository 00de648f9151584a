"""Where settings come from: a given flag, the model folder, the preset, or else a default."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from miniatures import prose, sentences, write_miniature
from support import (
    as_flags,
    copy_folder,
    delete_checkpoint,
    editing_description,
    error_of,
    read_checkpoint,
    read_description,
    read_weights,
    run_here,
)
from tiny_models import CONTEXT, write_model

from transformer_xl import UserError
from transformer_xl.config import VERSION
from transformer_xl.config.command_settings import EvalSettings, RunSettings
from transformer_xl.config.model_options import ContextConfig
from transformer_xl.config.presets import PRESETS
from transformer_xl.config.resolve import resolve

OWN_PLAN = {"n_layer": 2, "train_steps": 10}  # A size and a length, which turn auto off.


def training(**given):
    return resolve(RunSettings, given)


def evaluation(**given):
    return resolve(EvalSettings, given)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A project with the corpus `text` and the run `m`, which was given relative paths."""
    project = tmp_path_factory.mktemp("project")
    tiny.write_corpus(project / "text")
    flags = {"preset": "wt2_small", "keep_checkpoints": 10, "save_steps": 2, "log_interval": 4}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        run_here(*tiny.train_flags("text", "m", **flags, same_length=True, clamp_len=6, seed=3))
    return project


@pytest.fixture
def project(trained, tmp_path, monkeypatch):
    """A copy of that project, as the working folder."""
    monkeypatch.chdir(copy_folder(trained, tmp_path / "project"))
    return Path.cwd()


# What a run records.


def test_the_folder_records_every_flag_of_the_run(trained):
    recorded = read_description(trained / "m")
    unrecorded = RunSettings.flags().keys() - {*recorded["training"], *recorded["model"]}
    of_one_command = {"restart", "verbose", "profile", "final_validation"}
    assert unrecorded == {"model_dir", "eval_ckpt_path", "token_losses", *of_one_command}


def test_the_folder_records_its_preset_its_release_and_the_way_to_its_corpus(trained):
    recorded = read_description(trained / "m")
    assert recorded["training"]["preset"] == "wt2_small"
    assert recorded["written_by"] == VERSION
    assert recorded["places"]["data_dir"] == ["../text", str(trained / "text")]


# A resume.


@pytest.mark.slow
def test_the_folder_alone_resumes_exactly_from_anywhere(project, trained, tmp_path, monkeypatch):
    delete_checkpoint("m", 12)
    delete_checkpoint("m", 10)
    monkeypatch.chdir(tmp_path)
    log = run_here("train", "--model_dir=project/m").stderr
    assert "at step 8" in log and "Changed" not in log
    np.testing.assert_equal(read_checkpoint(project / "m"), read_checkpoint(trained / "m"))
    assert read_description(project / "m")["places"]["data_dir"][1] == str(project / "text")
    assert len(list(project.glob("m/model.ckpt-*.index"))) == 6
    rows = json.loads((project / "m/history.json").read_text())["rows"]
    assert [row["step"] for row in rows] == [4, 8, 12]


def test_a_resume_changes_only_the_given_flag(project):
    before = training(model_dir="m")
    after = training(model_dir="m", train_steps=32, preset="wt2_small")
    assert after.flags_to_record() == before.flags_to_record() | {"train_steps": 32}
    assert (after.optimizer.optimizer, after.train.train_batch_size) == ("adam", 4)
    assert after.evaluation_context == PRESETS["wt2_small"].evaluation


def test_a_restart_inherits_nothing(project):
    afresh = training(model_dir="m", restart=True, data_dir="text", **OWN_PLAN)
    assert (afresh.optimizer.optimizer, afresh.train.train_batch_size) == ("lamb", 256)


def test_a_run_that_never_saved_starts_again_unless_a_text_is_named(project):
    for file in project.glob("m/model.ckpt*"):
        file.unlink()
    assert training(model_dir="m").init.seed == 3
    assert training(model_dir="m", data_dir="text", **OWN_PLAN).init.seed == 0


def test_the_number_of_cpu_workers_is_inherited(project):
    recorded = read_description("m")["training"]["shares"]
    assert recorded is not None
    assert training(model_dir="m").train.shares == recorded
    assert training(model_dir="n", like="m", dropout=0.3).train.shares == recorded


def test_the_cpu_workers_are_chosen_anew_when_what_decided_them_changes(project):
    assert training(model_dir="m", execution="xla").train.shares is None
    assert training(model_dir="n", like="m", n_layer=16).train.shares is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("train --preset=wt103_base", "began with --preset=wt2_small"),
        ("train --preset=auto", "--restart"),
        ("train --init_std=0.5", "began with --init_std=0.02"),
        ("train --minutes=5", "for runs of auto"),
        ("train --pre_lnorm", "--pre_lnorm=False, not True"),
        ("train --activation=gelu", "--activation=relu, not gelu"),
        ("train --use_best", "no effect without --eval_interval"),
        ("train --ngram_decay=0.1", "no effect without --ngram_rows"),
        ("train --token_losses=x.npy", "is for `eval`"),
        ("train --data_dir=text --restart --preset=wt2_small --minutes=1", "for runs of auto"),
        ("train --like=m", "began with no --like"),
        ("eval --activation=gelu", "--activation=relu, not gelu"),
        ("eval --cache_size=9", "no effect without --cache"),
        ("eval --optimizer=adam", "does not take --optimizer"),
        ("eval --input=new.txt --eval_split=test", "--input and --eval_split"),
        ("--nodo_train --do_eval --optimizer=adam", "does not take --optimizer"),
        ("--cache", "no effect without --do_eval"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(flags, message, project):
    assert message in error_of(*flags.split(), "--model_dir=m")


# Which runs get auto.


@pytest.fixture
def book(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("book.txt").write_text("\n".join(sentences(300)), encoding="utf-8")
    return {"data_dir": "book.txt", "model_dir": "m", "amp": False}


def test_own_text_gets_auto(book):
    settings = training(**book)
    assert settings.is_auto
    assert settings.corpus.tokenizer == "bpe"


@pytest.mark.parametrize(
    "given",
    [
        {"activation": "gelu"},
        {"ngram_rows": 0},
        {"n_layer": 4},
        {"seed": 1},
        {"train_steps": 100},
        {"train_steps": 100, "pre_lnorm": True},
        {"minutes": 2, **OWN_PLAN},
    ],
    ids=",".join,
)
def test_auto_plans_around_any_other_flag(given, book):
    settings = training(**book, **given)
    assert settings.is_auto
    assert settings.optimizer.optimizer == "adam" and settings.model.d_model < 512
    assert {name: settings.chosen[name] for name in given} == given


def test_a_size_and_a_length_together_get_nvidias_defaults(book):
    settings = training(**book, n_head=4, train_steps=10)
    assert (settings.preset.preset, settings.model.n_layer) == (None, 16)


def test_a_standard_data_set_gets_nvidias_defaults(tmp_path):
    standard = write_miniature("wt2", tmp_path / "wikitext-2")
    assert training(data_dir=standard, model_dir=tmp_path / "m").preset.preset is None


def test_prepare_with_auto_leaves_the_tokens_that_auto_chooses(book):
    before = training(**book).corpus
    run_here("prepare", "--data_dir=book.txt", "--preset=auto", "--eval_batch_size=2")
    assert training(**book).corpus == before


def test_prepare_does_not_change_the_plan_for_three_files_of_unpunctuated_text(tmp_path):
    corpus = tmp_path / "text"
    corpus.mkdir()
    for seed, split in enumerate(("train", "valid", "test")):
        (corpus / f"{split}.txt").write_text("\n".join(prose(200, seed)).replace(".", ""))
    given = {"data_dir": corpus, "model_dir": tmp_path / "m", "amp": False}
    before = training(**given)
    run_here("prepare", f"--data_dir={corpus}")
    after = training(**given)
    assert before.is_auto and after.is_auto
    assert after.corpus == before.corpus
    assert training(**given | {"data_dir": corpus / "tfrecords"}).preset.preset is None


def test_auto_keeps_a_tokenizer_that_prepare_was_given(book):
    run_here("prepare", "--data_dir=book.txt", "--tokenizer=char")
    assert training(**book).corpus.tokenizer is None  # The corpus has it on record.


# Finding the corpus.


@pytest.fixture
def moved_model(project, tmp_path):
    """The model folder, moved away from its corpus."""
    return shutil.move(project / "m", tmp_path / "alone")


def forget_absolute_path(folder):
    with editing_description(folder) as description:
        description["places"]["data_dir"][1] = "/gone/text"


def test_a_moved_model_finds_its_corpus_at_the_absolute_path(moved_model, trained):
    assert training(model_dir=moved_model).data.data_dir == str(trained / "text")


def test_a_moved_model_finds_its_corpus_at_the_path_as_it_was_typed(moved_model):
    forget_absolute_path(moved_model)
    assert training(model_dir=moved_model).data.data_dir == "text"


@pytest.mark.parametrize("command", ["train", "eval"])
def test_a_corpus_that_is_gone_is_asked_for(command, moved_model):
    forget_absolute_path(moved_model)
    Path("text").rename("moved")
    message = error_of(command, f"--model_dir={moved_model}")
    assert "no longer at /gone/text. Name it with --data_dir" in message


def test_a_moved_corpus_is_recognized(project):
    Path("text").rename("moved")
    assert "is finished" in run_here("train", "--model_dir=m", "--data_dir=moved").stderr


def test_another_text_is_refused_with_the_way_to_fine_tune(project):
    tiny.write_corpus(project / "other", words=60, seed=1)
    assert "--warm_start_path" in error_of("train", "--model_dir=m", "--data_dir=other")


# Fine-tuning.


def test_a_warm_start_inherits_the_architecture_and_the_contexts_and_nothing_else(project):
    old = training(model_dir="m")
    new = training(data_dir="text", warm_start_path="m", model_dir="tuned", preset="wt103_base")
    assert (new.model, new.context) == (old.model, old.context)
    assert new.evaluation_context == old.evaluation_context
    assert (new.optimizer.optimizer, new.init.seed) == ("lamb", 0)


def test_a_warm_start_refuses_flags_for_new_weights(project):
    with pytest.raises(UserError, match="--init_std has no effect with --warm_start_path"):
        training(data_dir="text", warm_start_path="m", model_dir="tuned", init_std=0.5)


def test_no_preset_changes_the_context_of_a_model_that_has_only_one(project):
    write_model(project / "imported")
    new = training(data_dir="text", warm_start_path="imported", model_dir="n", preset="wt2_small")
    assert new.context == new.evaluation_context == CONTEXT


@pytest.mark.slow
def test_a_warm_start_keeps_the_weights_and_the_vocabulary(project):
    tiny.write_corpus(project / "other", words=60, seed=1)
    flags = as_flags(data_dir="other", warm_start_path="m", model_dir="tuned", preset="wt103_base")
    # The first step's learning rate is 0.
    run_here("train", *flags, "--train_steps=1", "--train_batch_size=4", "--nofinal_validation")
    old = read_description("m")
    new = read_description("tuned")
    assert all(new[part] == old[part] for part in ("model", "context", "vocabulary"))
    np.testing.assert_equal(read_weights("tuned"), read_weights("m"))
    assert read_checkpoint("tuned")["global_step"] == 1


# The context.


def test_eval_inherits_the_corpus_and_the_evaluation_context(project):
    settings = evaluation(model_dir="m", tgt_len=8)
    assert settings.context == ContextConfig(8, 256, True, 128)
    assert settings.data.data_dir == str(project / "text")


def test_a_preset_that_is_given_to_eval_supplies_its_context(project):
    settings = evaluation(model_dir="m", preset="wt103_base", batch_chunk=2)
    assert settings.context == ContextConfig(64, 640, True, 400)


def test_an_inherited_same_length_does_not_hide_the_segment_in_training(project):
    assert training(model_dir="m", mem_len=16).context.same_length
    assert not training(model_dir="m", mem_len=0).context.same_length
    assert training(model_dir="m", mem_len=0, same_length=True).context.same_length


def test_an_inherited_same_length_does_not_hide_the_segment_in_validation(project):
    def same_length(**given):
        return training(model_dir="m", **given).evaluation_context.same_length

    assert same_length(eval_mem_len=100)
    assert not same_length(eval_mem_len=0)
    assert same_length(eval_mem_len=0, eval_same_length=True)


# Other sources of flags.


@pytest.mark.parametrize("command", [training, evaluation])
def test_nvidias_environment_variable_turns_on_mixed_precision(command, project, monkeypatch):
    monkeypatch.setenv("TF_ENABLE_AUTO_MIXED_PRECISION", "1")
    assert command(model_dir="m").device.amp
    assert not command(model_dir="m", amp=False).device.amp
    monkeypatch.setenv("TF_ENABLE_AUTO_MIXED_PRECISION", "0")
    assert not command(model_dir="m").device.amp


def test_python_values_and_typed_text_give_the_same_settings(project):
    common = {"train_steps": 1, "text_field": "a"}
    typed = training(data_dir="text", n_layer="2", cutoffs="5, 9", dropout="0", **common)
    passed = training(
        data_dir=Path("text"), n_layer=np.int64(2), cutoffs=[5, 9], dropout=0, **common
    )
    assert typed == passed


def test_a_repeated_flag_takes_a_list_a_name_or_a_number_from_python():
    flag = RunSettings.flags()["text_field"]
    assert [flag.read(value) for value in (["a", "b"], "a", 2)] == [("a", "b"), ("a",), ("2",)]


def test_an_unknown_keyword_gets_a_suggestion():
    with pytest.raises(UserError, match="Did you mean --learning_rate"):
        training(lr=0.1)


# A folder that contradicts itself.


@pytest.mark.parametrize("command", ["train", "eval", "generate", "info"])
@pytest.mark.parametrize(("name", "value"), [("n_layer", 12), ("pre_lnorm", True)])
def test_a_description_that_contradicts_the_checkpoint_is_refused(command, name, value, project):
    with editing_description("m") as description:
        stored = description["model"][name]
        description["model"][name] = value
    message = error_of(command, "--model_dir=m")
    assert f"contradicts m/model.ckpt-12: {name} is {value} in the first and {stored} in" in message


@pytest.mark.parametrize("command", ["train", "eval", "generate", "info"])
def test_a_description_that_contradicts_the_vocabulary_is_refused(command, project):
    with editing_description("m") as description:
        description["vocabulary"] = "0123456789abcdef"
    assert "is not the one" in error_of(command, "--model_dir=m")
