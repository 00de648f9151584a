"""Documents from Python are saved once, as a corpus file that later commands read."""

import array
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow
import pytest
from corpora import HELD_OUT, Prepared, as_model, documents, ids_of, open_corpus
from miniatures import long_prose

from transformer_xl.data.saved_documents import save_documents
from transformer_xl.system.errors import UserError

TEXTS = long_prose(300)


def test_each_string_of_a_generator_is_one_document_exactly(tmp_path):
    texts = ['two\r\n"lines"\n', "é語\u2028\0", "12", *TEXTS]
    assert documents(save_documents((text for text in texts), tmp_path)) == texts


def test_missing_values_of_a_column_count_as_empty(tmp_path):
    column = np.array(["a", None, float("nan"), "", "b"], object)
    assert documents(save_documents(column, tmp_path)) == ["a", "b"]


@pytest.mark.parametrize("kind", [list, tuple, np.array, lambda ids: array.array("H", ids)])
def test_sequences_of_integers_are_token_ids(tmp_path, kind):
    sequences = np.random.default_rng(0).integers(50, size=(40, 30)).tolist()
    path = save_documents(map(kind, sequences), tmp_path)
    assert sorted(Prepared(path).document_ids()) == sorted(sequences)


def test_the_same_documents_give_the_same_file(tmp_path):
    assert save_documents(TEXTS, tmp_path) == save_documents(iter(TEXTS), tmp_path)
    assert len(list((tmp_path / "documents").glob("*.jsonl"))) == 1


def test_the_draft_of_a_killed_call_is_removed_by_the_next(tmp_path):
    script = (
        "import itertools, os, pathlib, sys\n"
        "from transformer_xl.data.saved_documents import save_documents\n"
        "texts = ('text' * 99 if n < 999 else os._exit(9) for n in itertools.count())\n"
        "save_documents(texts, pathlib.Path(sys.argv[1]))"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], check=False).returncode == 9
    assert list(tmp_path.rglob("*.partial"))
    path = save_documents(TEXTS, tmp_path)
    assert [file for file in path.parent.iterdir() if file.stat().st_size] == [path]


def test_ranks_may_save_the_same_documents_at_once(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        [path] = set(pool.map(save_documents, [TEXTS * 9] * 4, [tmp_path] * 4))
    assert documents(path) == TEXTS * 9


def test_other_documents_replace_nothing(tmp_path):
    first = save_documents(TEXTS, tmp_path)
    save_documents(["something else"], tmp_path)
    assert documents(first) == TEXTS


def test_a_run_resumes_on_more_documents_and_holds_out_what_it_did(tmp_path):
    corpus = open_corpus(save_documents(TEXTS, tmp_path), tokenizer="byte")
    more = save_documents([*long_prose(300, seed=1), *TEXTS], tmp_path)
    resumed = open_corpus(more, **as_model(corpus))
    assert all(ids_of(resumed, split) == ids_of(corpus, split) for split in HELD_OUT)
    assert resumed.tokens("train") > 2 * corpus.tokens("train")


def test_memory_does_not_grow_with_the_number_of_documents(tmp_path):
    tracemalloc.start()
    try:
        path = save_documents((f"{number} {TEXTS[0] * 20}" for number in range(3000)), tmp_path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 20


def failing_half_way():
    yield from TEXTS
    raise ConnectionError("the server has gone")


@pytest.mark.parametrize(
    ("corpus", "message"),
    [
        (failing_half_way, "after 300 of them, with ConnectionError: the server has gone"),
        (lambda: ["a", b"b"], "index 1 is of type bytes"),
        (lambda: ["a", [1, 2]], "index 1 is of another kind"),
        (lambda: [[1, -1]], "has -1 among its token ids"),
        (lambda: [["a", "b"]], "index 0 is of type list"),
        (lambda: np.arange(9), r"put it in a list: \[ids\]"),
        (lambda: ["\ud83d"], "half a character"),
        (lambda: [None, ""], "There are no documents"),
        (lambda: {"text": "a"}, "of type dict"),
        (lambda: 3, "of type int"),
        (lambda: pyarrow.table({"text": ["a"]}), "Give its column of text"),
    ],
)
def test_bad_documents_get_a_message_and_leave_nothing_behind(tmp_path, corpus, message):
    with pytest.raises(UserError, match=message):
        save_documents(corpus(), tmp_path / "new" / "model")
    assert not list(tmp_path.iterdir())
