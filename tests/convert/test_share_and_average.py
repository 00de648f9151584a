"""`share` and `average`, and what a folder for other people may show."""

import dataclasses
import json
import re
import shlex
import shutil
import tarfile

import numpy as np
import pytest
import tiny
from corpora import unpack_release
from support import read_checkpoint, read_weights, report_rows, run_here, shared
from tiny_models import WIKITEXT, Uncached, subwords, write_model, write_trained

import transformer_xl
from transformer_xl.checkpoints import bundle
from transformer_xl.checkpoints.model_folder import ModelFolder
from transformer_xl.nn.initialization import zeros
from transformer_xl.nn.weights import Weights
from transformer_xl.vocabulary import Vocabulary

LINE = "Ann hid both keys under Bert's green kettle before leaving Oslo last winter"
PASSAGE = LINE.split()
PRIVATE = Vocabulary.from_words([*WIKITEXT.tokens[:5], *"bcdefghijklm", *PASSAGE])


def shared_copy(folder, *flags):
    run_here("share", f"--model_dir={folder}", f"--output={folder}-shared", *flags)
    return folder.with_name(f"{folder.name}-shared")


def longest_run(tokens, passage):
    """The most words of `passage` that follow one another in `tokens`, in either direction."""
    steps = "".join(
        "x" if abs(step) == 1 else " " for step in np.diff([*map(tokens.index, passage)])
    )
    return 1 + max(map(len, steps.split(" ")))


@pytest.mark.parametrize(
    "changes",
    [{}, {"div_val": 1, "tie_weight": False}, {"div_val": 1, "cutoffs": ()}, {"tie_weight": False}],
)
def test_shared_words_spell_no_passage_and_score_the_same(tmp_path, changes):
    folder = write_trained(tmp_path / "m", PRIVATE, n_layer=1, **changes)
    copy = shared_copy(folder)
    tokens = (copy / "vocabulary.txt").read_text(encoding="utf-8").split()
    assert sorted(tokens) == sorted(PRIVATE.tokens) and longest_run(tokens, PASSAGE) <= 3
    before = Uncached(folder, 4, len(tokens)).log_probs(np.arange(len(tokens)))
    after = Uncached(copy, 4, len(tokens)).log_probs([*map(tokens.index, PRIVATE.tokens)])
    np.testing.assert_allclose(after, before, atol=1e-5)
    np.testing.assert_equal(read_weights(shared_copy(copy)), read_weights(copy))


def test_the_order_of_shared_words_does_not_depend_on_the_text(tmp_path):
    backwards = Vocabulary.from_words([*PRIVATE.tokens[:17], *reversed(PASSAGE)])
    one, other = (write_trained(tmp_path / n, v) for n, v in [("a", PRIVATE), ("b", backwards)])
    assert Vocabulary.load(shared_copy(one)).tokens == Vocabulary.load(shared_copy(other)).tokens


def test_prose_under_the_name_of_a_standard_data_set_is_shuffled(tmp_path):
    copy = shared_copy(write_trained(tmp_path / "m", PRIVATE, dataset="wt103"))
    assert longest_run(Vocabulary.load(copy).tokens, PASSAGE) <= 3


def test_rare_characters_spell_no_passage(tmp_path):
    passage = [*"我把钥匙藏在绿色水壶下面了"]
    vocabulary = Vocabulary(["\n", *"abcdefghijklmno", "<unk>", *passage], "char")
    copy = shared_copy(write_trained(tmp_path / "m", vocabulary))
    assert longest_run(Vocabulary.load(copy).tokens, passage) <= 3


@pytest.mark.parametrize("command", ["share --output", "export --export_dir"])
def test_hashed_tables_on_ids_that_spell_a_passage_are_not_handed_on(tmp_path, command):
    folder = write_trained(tmp_path / "m", PRIVATE, ngram_rows=11)
    refusal = run_here(*command.split(), tmp_path / "out", f"--model_dir={folder}", status=1).stderr
    assert "--ngram_rows=0" in refusal and list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("kind", ["standard", "imported", "subwords", "already shuffled"])
def test_an_order_that_shows_no_text_is_kept(tmp_path, kind):
    folder = {
        "standard": lambda path: write_trained(path, WIKITEXT, dataset="wt103"),
        "imported": lambda path: write_model(path, PRIVATE),
        "subwords": lambda path: write_trained(path, subwords(), ngram_rows=11),
        "already shuffled": lambda path: write_trained(
            path, dataclasses.replace(PRIVATE, public_order=True), ngram_rows=11
        ),
    }[kind](tmp_path / "m")
    copy = shared_copy(folder)
    assert Vocabulary.load(copy).tokens == Vocabulary.load(folder).tokens
    np.testing.assert_equal(read_weights(copy), read_weights(folder))


@pytest.mark.slow
@pytest.mark.parametrize("release", ["8ffd9e1", "db31764"])
@pytest.mark.parametrize("command", ["share --output=out", "export --format=onnx --export_dir=out"])
def test_a_releases_word_model_is_shuffled(release, command, tmp_path, monkeypatch):
    with tarfile.open(shared(f"releases/{release}.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    rarest = Vocabulary.load("word").tokens[-40:]
    run_here(*command.split(), "--model_dir=word")
    assert longest_run(Vocabulary.load("out").tokens, rarest) <= 3
    for score in json.loads((tmp_path / "expected.json").read_text("utf-8"))["runs"]["word"][
        "scores"
    ]:
        found = transformer_xl.load("out").score(score["text"]).log_prob
        assert found == pytest.approx(score["log_prob"], rel=1e-4)


@pytest.mark.slow
def test_a_renumbered_model_knows_its_splits_and_refuses_their_old_records(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack_release("db31764", tmp_path))
    shared_copy(tmp_path / "word")

    def evaluated(model, data, status=0):
        flags = [f"--model_dir={model}", f"--data_dir={data}", "--eval_split=test", "--tgt_len=16"]
        log = run_here("eval", *flags, "--eval_batch_size=2", status=status).stderr
        return log if status else report_rows(tmp_path / "summary.json")[-1]["data"]["eval_loss"]

    assert evaluated("word-shared", "wiki.txt") == pytest.approx(evaluated("word", "wiki.txt"))
    shutil.copytree("wiki.txt.prepared", "records", ignore=shutil.ignore_patterns("txl-prepared"))
    assert "got new ids when it was shared" in evaluated("word-shared", "records", status=1)


def test_a_shared_run_has_plain_files_with_no_state_and_no_path(tiny_run, tiny_corpus, tmp_path):
    folder = shutil.copytree(tiny_run.folder, tmp_path / "tiny_model", symlinks=True)
    copy = shared_copy(folder)
    assert sorted(file.name for file in copy.iterdir()) == [
        *("README.md", "checkpoint", "model.ckpt.data-00000-of-00001", "model.ckpt.index"),
        *("model.json", "vocabulary.json", "vocabulary.txt"),
    ]
    for file in copy.iterdir():
        assert not file.is_symlink() and b"tiny_" not in file.read_bytes(), file
    others = set(read_checkpoint(copy)) - set(read_weights(folder))
    assert others == {"global_step", "run/format_version", "run/model"}
    assert "No score is recorded" in (copy / "README.md").read_text()
    assert json.loads((copy / "model.json").read_text())["fitted"]["cache_lambda"] >= 0
    losses = []
    for model in (folder, copy):
        run_here(*tiny.eval_flags(tiny_corpus, model))
        losses.append(report_rows(tmp_path / f"{model.name}-eval.json")[-1]["data"]["eval_loss"])
    assert losses[0] == pytest.approx(losses[1], abs=1e-6)


def test_the_readme_has_the_score_of_a_checkpoint_that_is_not_the_best(tmp_path):
    folder, losses = write_model(tmp_path / "m"), {0: 1.25, 1: 2.5}
    times = {"timestamp": "1", "elapsedtime": "1"}
    rows = [times | {"step": n, "data": {"valid_loss": losses[n]}} for n in losses]
    (folder / "history.json").write_text(json.dumps({"format_version": 2, "rows": rows}))
    assert "2.5000 nats" in (shared_copy(folder) / "README.md").read_text()


@pytest.mark.slow
def test_the_readme_has_the_best_checkpoints_score_and_commands_that_run(tmp_path, monkeypatch):
    with tarfile.open(shared("releases/db31764.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    copy = shared_copy(tmp_path / "auto", "--eval_ckpt_path=best")
    step, readme = read_checkpoint(copy)["global_step"], (copy / "README.md").read_text()
    rows = json.loads((tmp_path / "auto/history.json").read_text())["rows"]
    [loss] = {row["data"].get("valid_loss") for row in rows if row["step"] == step} - {None}
    assert f"{loss:.4f}" in readme and "512 subwords" in readme
    monkeypatch.chdir(copy)
    for command in re.findall(r"    transformer-xl ((?:generate|score) .*)", readme):
        result = run_here(*shlex.split(command.replace("FILE", "README.md")))
        assert result.stdout and "damaged" not in result.stderr


def test_average(tiny_run, tmp_path):
    command = ["average", f"--model_dir={tiny_run.folder}", f"--output={tmp_path}/mean", "--last=2"]
    run_here(*command)
    late, last = (read_weights(tiny_run.folder / f"model.ckpt-{step}") for step in (8, 12))
    mean = read_weights(tmp_path / "mean")
    for name in last:
        np.testing.assert_allclose(mean[name], (late[name] + last[name]) / 2, atol=1e-7)
    assert "Parameters" in run_here("info", f"--model_dir={tmp_path}/mean").stdout
    assert "already exists" in run_here(*command, status=1).stderr
    assert "two or more" in run_here(*command, "--last=1", status=1).stderr
    assert "Name none" in run_here(*command, tiny_run.folder, tiny_run.folder, status=1).stderr


def test_a_folder_in_an_average_is_the_checkpoint_that_it_stands_for(tmp_path):
    folder = ModelFolder(write_model(tmp_path / "m"))
    folder.describe(dataclasses.replace(folder.description(), training={"use_best": True}))
    weights, best = {"": Weights(folder.description().model, zeros)}, folder.checkpoint(1)
    folder.add(2, lambda at: bundle.write(at, weights, {"global_step": 2, "run/best_step": 1}))
    log = run_here("average", folder.path, best, f"--output={tmp_path}/mean").stderr
    assert f"Averaged {best}, {best}" in log


def test_average_takes_the_hashed_tables_too(tmp_path):
    one, other = (write_model(tmp_path / name, ngram_rows=11) for name in "ab")
    run_here("average", one, other, f"--output={tmp_path}/mean")
    mean = read_weights(tmp_path / "mean")
    assert mean["transformer/ngram_embed/lookup_table"].any()
    np.testing.assert_equal(mean, read_weights(one))


@pytest.mark.parametrize(
    "changes",
    [{"pre_lnorm": True}, {"activation": "gelu"}, {"layer_norm_epsilon": 1e-5}, {"d_inner": 8}],
)
def test_average_refuses_models_that_differ_in_any_field(tmp_path, changes):
    models = write_model(tmp_path / "a"), write_model(tmp_path / "b", **changes)
    refusal = run_here("average", *models, f"--output={tmp_path}/mean", status=1).stderr
    assert f"differ in {', '.join(changes)}." in refusal and not (tmp_path / "mean").exists()


def test_average_refuses_another_vocabulary(tmp_path):
    models = write_model(tmp_path / "a"), write_model(tmp_path / "b", PRIVATE)
    refusal = run_here("average", *models, f"--output={tmp_path}/mean", status=1).stderr
    assert "differ in vocabulary." in refusal
