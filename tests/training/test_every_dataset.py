"""Every standard data set, and every kind of real text, trains and evaluates."""

import math

import pytest
import tiny
from miniatures import STANDARD_DATASETS, write_miniature
from running import soak
from support import report_rows, run_here, shared

LIKE_ANOTHER = ("ptb", "text8", "wt2", "wt103")  # Once prepared, these test nothing new.


def assert_learns(text, tmp_path, **flags):
    """Checks that a short run beats its own first loss on held-out text. Returns eval's summary."""
    model = tmp_path / "model"
    options = {"train_steps": 90, "log_interval": 10, "optimizer": "adam", "train_batch_size": 8}
    run_here(*tiny.train_flags(text, model, **options, **flags))
    first = report_rows(tmp_path / "model.json")[0]["data"]["train_loss"]
    run_here(*tiny.eval_flags(text, model, max_eval_batch=50))
    summary = report_rows(tmp_path / "model-eval.json")[-1]["data"]
    assert summary["eval_loss"] < first - 0.2
    return summary


@pytest.mark.parametrize(
    "dataset", [soak(name) if name in LIKE_ANOTHER else name for name in STANDARD_DATASETS]
)
@pytest.mark.slow
def test_a_miniature_of_each_data_set_is_learnt(dataset, tmp_path):
    assert_learns(write_miniature(dataset, tmp_path / "text"), tmp_path, dataset=dataset)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        soak("shakespeare.txt", {"tokenizer": "bpe", "max_vocab": 500}),
        soak("sanguo-yanyi.utf8.txt", {"tokenizer": "char"}),
        soak("don-quijote.latin1.txt", {"tokenizer": "char", "encoding": "latin-1"}),
        ("enwik-piece.xml", {"tokenizer": "byte"}),
        soak("text8-head.txt", {"tokenizer": "word"}),
    ],
)
@pytest.mark.slow
def test_real_text_trains_with_one_command(name, flags, tmp_path):
    (tmp_path / name).write_bytes(shared(f"corpora/other/{name}").read_bytes())
    summary = assert_learns(tmp_path / name, tmp_path, **flags)
    assert ("eval_bits_per_byte" in summary) == (flags["tokenizer"] != "word")
    if flags["tokenizer"] == "byte":
        assert summary["eval_bits_per_byte"] == pytest.approx(summary["eval_loss"] / math.log(2))
