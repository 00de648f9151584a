"""Every run ends with a score on the same text, whatever its tokenizer and its batches."""

from pathlib import Path

import pytest
import tiny
from miniatures import sentences
from support import copy_folder, info_json, read_description, report_rows, run_here

from transformer_xl.config.corpus_options import CorpusConfig, DataPaths
from transformer_xl.data_utils import Corpus
from transformer_xl.training import validation
from transformer_xl.training.validation import FinalValidation

TOKENIZERS = ({"tokenizer": "byte"}, {"tokenizer": "char"}, {"tokenizer": "bpe", "max_vocab": 300})


def write_book(path, seed=0):
    path.write_text("\n".join(sentences(2000, seed=seed)).replace("e", "é"), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    return write_book(tmp_path_factory.mktemp("final") / "book.txt")


def final_validation(book, batch_size=4, **flags):
    corpus = Corpus.open(DataPaths(str(book)), CorpusConfig(**flags))
    return FinalValidation.of(corpus, batch_size, tgt_len=8)


def test_all_tokenizers_cover_the_whole_split(book):
    flags = (*TOKENIZERS, {"tokenizer": "word"})
    scores = [final_validation(book, **each).score(1, 1.0) for each in flags]
    assert all(score.is_whole_split for score in scores)
    assert len({score.text_digest for score in scores}) == 1


def test_all_tokenizers_cover_the_same_bytes_of_a_long_split(book, monkeypatch):
    monkeypatch.setattr(validation, "FINAL_VALIDATION_BYTES", 1001)
    finals = [final_validation(book, **flags) for flags in TOKENIZERS]
    assert {len(final.covered.text) for final in finals} == {1001}
    assert len({final.score(1, 1.0).text_digest for final in finals}) == 1
    assert not any(final.covered.is_whole_split for final in finals)


def test_other_text_has_another_digest(book, tmp_path):
    books = (book, write_book(tmp_path / "other.txt", seed=1))
    scores = [final_validation(each, tokenizer="byte").score(1, 1.0) for each in books]
    assert scores[0].text_digest != scores[1].text_digest


def test_a_split_that_is_too_short_for_the_batch_is_still_scored(book):
    final = final_validation(book, batch_size=10**5, tokenizer="byte")
    assert validation.token_count(final.batches) == len(final.covered.ids) // 2


@pytest.fixture(scope="module")
def unvalidated_preset(tiny_corpus, tmp_path_factory):
    """A run of wt2_small, which has no --eval_interval, by the `train` command."""
    folder = tmp_path_factory.mktemp("preset") / "m"
    flags = tiny.train_flags(tiny_corpus, folder, preset="wt2_small", eval_batch_size=4)
    run_here(*(flag for flag in flags if not flag.startswith("--final_validation")))
    return folder


def test_a_run_without_periodic_validations_has_the_score_that_eval_gives(unvalidated_preset):
    folder = unvalidated_preset
    run_here("eval", f"--model_dir={folder}", f"--raport_file={folder}-eval.json")
    measured = report_rows(Path(f"{folder}-eval.json"))[-1]["data"]
    [facts] = info_json(folder)
    assert facts["valid_loss"] == pytest.approx(measured["eval_loss"], abs=1e-6)
    assert facts["valid_tokens"] == measured["eval_tokens"]


def test_the_table_has_the_scores_of_such_runs(unvalidated_preset):
    table = run_here("info", unvalidated_preset, unvalidated_preset).stdout
    assert "valid_loss" in table and "valid_perplexity" in table


def test_the_reports_summary_has_the_score(unvalidated_preset):
    summary = report_rows(Path(f"{unvalidated_preset}.json"))[-1]["data"]
    assert summary["final_valid_loss"] == read_description(unvalidated_preset)["score"]["loss"]


@pytest.mark.slow
def test_a_finished_run_can_be_scored_later(tiny_run, tmp_path):
    folder = copy_folder(tiny_run.folder, tmp_path / "m")
    assert "valid_loss" not in info_json(folder)[0]
    run_here("train", f"--model_dir={folder}", f"--raport_file={folder}.json", "--final_validation")
    [facts] = info_json(folder)
    assert facts["valid_is_whole_split"]
    assert facts["best_step"] == facts["updates"] == 12
