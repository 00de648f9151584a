"""A run remembers itself: a given flag wins, then the folder, then the preset, then the default."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from miniatures import sentences, write_miniature
from support import as_flags, read_checkpoint, read_weights, run_here
from tiny_models import CONTEXT, write_model

from transformer_xl import UserError
from transformer_xl.config import VERSION
from transformer_xl.config.command_settings import EvalSettings, RunSettings
from transformer_xl.config.model_options import ContextConfig
from transformer_xl.config.presets import PRESETS
from transformer_xl.config.resolve import resolve


def training(**given):
    return resolve(RunSettings, given)


def described(folder):
    return json.loads(Path(folder, "model.json").read_text())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A project that holds a corpus and a run, which was given relative paths."""
    project = tmp_path_factory.mktemp("project")
    tiny.write_corpus(project / "text")
    flags = {"preset": "wt2_small", "keep_checkpoints": 10, "save_steps": 2, "log_interval": 4}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        run_here(*tiny.train_flags("text", "m", **flags, same_length=True, clamp_len=6, seed=3))
    return project


@pytest.fixture
def project(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "project", symlinks=True))
    return Path.cwd()


def test_the_folder_records_every_setting(trained):
    recorded = described(trained / "m")
    unrecorded = RunSettings.flags().keys() - {*recorded["training"], *recorded["model"]}
    assert unrecorded == {"model_dir", "eval_ckpt_path", "restart", "profile", "token_losses"}
    assert recorded["training"]["preset"] == "wt2_small" and recorded["written_by"] == VERSION
    assert recorded["places"]["data_dir"] == ["../text", str(trained / "text")]


@pytest.mark.slow
def test_the_folder_alone_resumes_exactly_from_anywhere(project, trained, tmp_path, monkeypatch):
    for file in project.glob("m/model.ckpt-1[02].*"):
        file.unlink()
    monkeypatch.chdir(tmp_path)
    log = run_here("train", "--model_dir=project/m").stderr
    assert "at step 8" in log and "Changed" not in log and "Warning" not in log
    np.testing.assert_equal(read_checkpoint(project / "m"), read_checkpoint(trained / "m"))
    assert described(project / "m")["places"]["data_dir"][1] == str(project / "text")
    assert len(list(project.glob("m/model.ckpt-*.index"))) == 6
    rows = json.loads((project / "m/history.json").read_text())["rows"]
    assert [row["step"] for row in rows] == [4, 8, 12]


def test_only_the_given_flag_changes(project):
    after = training(model_dir="m", train_steps=32, preset="wt2_small")
    assert after.recipe() == training(model_dir="m").recipe() | {"train_steps": 32}
    assert (after.optimizer.optimizer, after.train.train_batch_size) == ("adam", 4)
    assert after.evaluation_context == PRESETS["wt2_small"].evaluation
    afresh = training(model_dir="m", restart=True, data_dir="text", n_layer=2)
    assert (afresh.optimizer.optimizer, afresh.train.train_batch_size) == ("lamb", 256)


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
        ("--nodo_train --do_eval --optimizer=adam", "does not take --optimizer"),
        ("--cache", "no effect without --do_eval"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(flags, message, project):
    assert message in run_here(*flags.split(), "--model_dir=m", status=1).stderr


def test_the_shares_are_chosen_anew_when_what_decided_them_changes(project):
    assert training(model_dir="m").train.shares == described("m")["training"]["shares"] is not None
    assert training(model_dir="n", like="m", dropout=0.3).train.shares is not None
    assert training(model_dir="m", execution="xla").train.shares is None
    assert training(model_dir="n", like="m", n_layer=16).train.shares is None


def test_own_text_gets_auto_unless_there_is_a_recipe_or_a_flag_of_the_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("book.txt").write_text("\n".join(sentences(3000)), encoding="utf-8")
    plain = training(data_dir="book.txt", model_dir="m", seed=1)
    assert (plain.preset.preset, plain.corpus.tokenizer, plain.init.seed) == ("auto", "bpe", 1)
    assert (
        training(data_dir="book.txt", model_dir="m", n_layer=1, minutes=2).preset.preset == "auto"
    )
    assert training(data_dir="book.txt", model_dir="m", n_head=4).model.n_layer == 16
    standard = write_miniature("wt2", tmp_path / "wikitext-2")
    assert training(data_dir=standard, model_dir="m").preset.preset is None

    run_here("prepare", "--data_dir=book.txt", "--preset=auto")
    assert training(data_dir="book.txt", model_dir="m").corpus == plain.corpus
    run_here("prepare", "--data_dir=book.txt", "--tokenizer=char")
    assert training(data_dir="book.txt", model_dir="m").corpus.tokenizer is None  # Its choice.


def test_the_corpus_is_found_after_a_move_or_else_asked_for(project, trained, tmp_path):
    alone = shutil.move(project / "m", tmp_path / "alone")
    assert training(model_dir=alone).data.data_dir == str(trained / "text")
    fields = described(alone)
    fields["places"]["data_dir"][1] = "/gone/text"
    (alone / "model.json").write_text(json.dumps(fields))
    assert training(model_dir=alone).data.data_dir == "text"  # As it was typed.
    Path("text").rename("moved")
    for command in ("train", "eval"):
        log = run_here(command, f"--model_dir={alone}", status=1).stderr
        assert "no longer at /gone/text" in log and "--data_dir" in log
    assert "is finished" in run_here("train", f"--model_dir={alone}", "--data_dir=moved").stderr


def test_another_text_is_refused_with_the_way_to_fine_tune(project):
    tiny.write_corpus(project / "other", words=60, seed=1)
    assert (
        "--warm_start_path"
        in run_here("train", "--model_dir=m", "--data_dir=other", status=1).stderr
    )


def test_a_run_that_never_saved_starts_again_unless_a_text_is_named(project):
    for file in project.glob("m/model.ckpt*"):
        file.unlink()
    assert training(model_dir="m").init.seed == 3
    assert training(model_dir="m", data_dir="text", n_layer=1).init.seed == 0


def test_eval_takes_a_split_or_an_input_but_not_both(project):
    with pytest.raises(UserError, match="--input and --eval_split"):
        resolve(EvalSettings, {"model_dir": "m", "input": "new.txt", "eval_split": "test"})


def test_a_warm_start_takes_architecture_and_context_but_no_schedule(project):
    old = training(model_dir="m")
    new = training(data_dir="text", warm_start_path="m", model_dir="tuned", preset="wt103_base")
    assert (new.model, new.context) == (old.model, old.context)
    assert new.evaluation_context == old.evaluation_context
    assert (new.optimizer.optimizer, new.init.seed) == ("lamb", 0)
    with pytest.raises(UserError, match="--init_std has no effect on a warm start"):
        training(data_dir="text", warm_start_path="m", model_dir="tuned", init_std=0.5)


def test_no_preset_changes_the_context_of_a_model_that_has_only_one(project):
    write_model(project / "imported")
    new = training(data_dir="text", warm_start_path="imported", model_dir="n", preset="wt2_small")
    assert new.context == new.evaluation_context == CONTEXT


@pytest.mark.slow
def test_a_warm_start_keeps_the_weights_and_the_vocabulary(project):
    tiny.write_corpus(project / "other", words=60, seed=1)
    flags = as_flags(data_dir="other", warm_start_path="m", model_dir="tuned", preset="wt103_base")
    run_here("train", *flags, "--train_steps=1", "--train_batch_size=4")  # Whose rate is 0.
    old, new = described("m"), described("tuned")
    assert all(new[part] == old[part] for part in ("model", "context", "vocabulary"))
    np.testing.assert_equal(read_weights("tuned"), read_weights("m"))
    assert read_checkpoint("tuned")["global_step"] == 1


def test_eval_takes_the_folders_corpus_and_context_unless_a_preset_is_given(project):
    own = resolve(EvalSettings, {"model_dir": "m", "tgt_len": 8})
    assert own.context == ContextConfig(8, 256, True, 128)
    assert (own.data.data_dir, own.evaluation.eval_batch_size) == (str(project / "text"), 16)
    nvidias = resolve(EvalSettings, {"model_dir": "m", "preset": "wt103_base", "batch_chunk": 2})
    assert nvidias.context == ContextConfig(64, 640, True, 400)


def test_python_values_and_typed_text_give_the_same_settings(project):
    typed = training(data_dir="text", n_layer="2", cutoffs="5, 9", dropout="0", text_field=["a"])
    passed = training(
        data_dir=Path("text"), n_layer=np.int64(2), cutoffs=[5, 9], dropout=0, text_field="a"
    )
    assert typed == passed
    assert training(data_dir="text", n_layer=2, text_field=2).corpus.text_field == ("2",)
    with pytest.raises(UserError, match="Did you mean --learning_rate"):
        training(lr=0.1)


@pytest.mark.parametrize("command", ["train", "eval", "generate", "info"])
@pytest.mark.parametrize(("name", "value"), [("n_layer", 12), ("pre_lnorm", True)])
def test_a_folder_that_contradicts_itself_is_refused(command, name, value, project):
    fields = described("m")
    held, fields["model"][name] = fields["model"][name], value
    Path("m/model.json").write_text(json.dumps(fields))
    message = run_here(command, "--model_dir=m", status=1).stderr.splitlines()[-1]
    assert f"contradicts m/model.ckpt-12: {name} is {value} in the first and {held} in" in message

    fields["model"][name], fields["vocabulary"] = held, "0123456789abcdef"
    Path("m/model.json").write_text(json.dumps(fields))
    assert "is not the one" in run_here(command, "--model_dir=m", status=1).stderr
