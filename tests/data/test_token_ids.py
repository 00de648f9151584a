"""Corpora of token ids from a user's own tokenizer."""

import gzip
import io
import json
import re

import numpy as np
import pytest
from corpora import Prepared, as_model, ids_of, open_corpus, refusal, text_of, write_files
from miniatures import joined, prose
from table_files import as_json_lines, parquet

from transformer_xl.config.corpus_options import SPLITS, CorpusConfig
from transformer_xl.data_utils import file_ids

MATRIX = np.random.default_rng(0).integers(5, 300, (100, 40))
SEQUENCES = MATRIX.tolist()


def npy(array, **options):
    buffer = io.BytesIO()
    np.save(buffer, array, **options)
    return buffer.getvalue()


SAME_IDS = {
    "a.jsonl": as_json_lines({"input_ids": ids, "attention_mask": [1] * 40} for ids in SEQUENCES),
    "other-name.jsonl": as_json_lines({"n": 1, "notes": ids} for ids in SEQUENCES),
    "lists.jsonl": as_json_lines(SEQUENCES),
    "array.json": json.dumps(SEQUENCES),
    "a.parquet": parquet(input_ids=SEQUENCES),
    "from_pandas.csv": "id,input_ids\n" + "".join(f'7,"{ids}"\n' for ids in SEQUENCES),
    "strings.jsonl": as_json_lines({"input_ids": list(map(str, ids))} for ids in SEQUENCES),
    "floats.jsonl": as_json_lines({"input_ids": list(map(float, ids))} for ids in SEQUENCES),
    "a.npy": npy(MATRIX),
    "big-endian.npy.gz": gzip.compress(npy(MATRIX.astype(">u2"))),
}


@pytest.mark.parametrize("name", SAME_IDS)
def test_ids_keep_their_numbers_and_each_sequence_is_a_document(tmp_path, name):
    prepared = Prepared(write_files(tmp_path, {name: SAME_IDS[name]}))
    assert sorted(prepared.document_ids()) == sorted(SEQUENCES)
    assert prepared.vocabulary.document_end_id == 300


@pytest.mark.parametrize("save", [npy, lambda ids: json.dumps(ids.tolist())], ids=["npy", "json"])
def test_one_long_sequence_is_split_and_gets_no_token_of_ours(tmp_path, save):
    ids = np.arange(40_000)
    prepared = Prepared(write_files(tmp_path, {f"a.{'npy' if save is npy else 'json'}": save(ids)}))
    assert sorted(id for split in SPLITS for id in prepared.ids[split]) == ids.tolist()
    assert len(prepared.vocabulary) == len(ids)


def test_named_files_of_ids_are_the_splits_as_they_are(tmp_path):
    files = {"train.npy": npy(MATRIX[:90].ravel()), "val.npy": npy(MATRIX[90:].ravel())}
    prepared = Prepared(write_files(tmp_path, files))
    assert prepared.ids == {
        "train": MATRIX[:90].ravel().tolist(),
        "valid": MATRIX[90:].ravel().tolist(),
    }


def test_max_vocab_makes_room_for_ids_that_the_corpus_lacks(tmp_path):
    prepared = Prepared(write_files(tmp_path, {"a.npy": npy(MATRIX)}), max_vocab=512)
    assert prepared.vocabulary.document_end_id == 512


def test_ids_index_the_tokenizer_that_vocabulary_names(tmp_path):
    words = ["<eos>", *(f"word{id}" for id in range(1, 300))]
    write_files(tmp_path, {"words.txt": joined(words), "a.npy": npy(MATRIX)})
    prepared = Prepared(tmp_path / "a.npy", vocabulary=tmp_path / "words.txt")
    assert sorted(prepared.document_ids()) == sorted(SEQUENCES)
    assert prepared.vocabulary.tokens[:300] == words


def test_a_resume_adds_larger_ids_as_new_tokens(tmp_path):
    corpus = open_corpus(write_files(tmp_path, {"a.npy": npy(MATRIX)}))
    resumed = open_corpus(write_files(tmp_path, {"b.jsonl": "[7, 300, 999]"}), **as_model(corpus))
    assert resumed.vocabulary().tokens[-3:] == ["<end of document>", "300", "999"]
    assert "7 300 999" in text_of(resumed, "train")
    assert ids_of(resumed, "valid") == ids_of(corpus, "valid")


@pytest.mark.parametrize("name", ["b.npy", "b.txt"])
def test_eval_reads_ids_from_a_file_or_from_lines_of_numbers(tmp_path, name):
    files = {"a.npy": npy(MATRIX), "b.npy": npy([[5, 6], [7, 8]]), "b.txt": "5 6\n7 8\n"}
    vocabulary = open_corpus(write_files(tmp_path, files) / "a.npy").vocabulary()
    pieces = file_ids(tmp_path / name, vocabulary, CorpusConfig())
    assert np.concatenate([ids for ids, _ in pieces]).tolist() == [5, 6, 300, 7, 8, 300]


def test_a_small_array_among_text_files_is_skipped(tmp_path):
    prepared = Prepared(write_files(tmp_path, {"a.txt": joined(prose(300)), "b.npy": npy([1, 2])}))
    assert "Not read: b.npy" in prepared.log


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"input_ids": [1, 2]}\n{"input_ids": [3, -100]}', "Line 2 .* has -100 among"),
        ("a.jsonl", '{"input_ids": [1, 99999999999999999999999]}', "from 0 to 2,097,151"),
        ("a.jsonl", '{"input_ids": [1, 2.5]}', "has 2.5 among"),
        ("a.csv", "id,input_ids\n1,[5 6 ... 8 9]\n", "has '...' among"),
        ("a.jsonl", '{"text": [1, 2]}\n{"text": "one two"}', "has text on line 2"),
        ("a.npy", npy([[1, 2], [3, -1]]), "Row 2 .* has -1 among"),
        ("a.npy", npy([0.5, 1.5]), "of type float64"),
        ("a.npy", npy(np.array([[1], [2, 3]], object), allow_pickle=True), "of type object"),
        ("a.npy", npy(MATRIX.T), "stored by columns"),
        ("a.npy", npy(MATRIX)[:-9], "cut short"),
        ("a.npy", b"not an array", "as a NumPy array"),
    ],
    ids=lambda value: "",
)
def test_bad_ids_get_a_message_and_leave_no_ids_behind(tmp_path, name, content, message):
    path = write_files(tmp_path, {name: content}) / name
    assert re.search(message, refusal(path))
    assert not list(tmp_path.rglob("*.ids")) + list(tmp_path.rglob(".draft"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tokenizer": "bpe"}, "tokenized already"),
        ({"min_count": 2}, "tokenized already"),
        ({"max_vocab": 299}, "has the id 299"),
        ({"documents": "lines"}, "Token ids have no lines"),
    ],
)
def test_a_flag_for_text_is_refused(tmp_path, flags, message):
    assert message in refusal(write_files(tmp_path, {"a.npy": npy(MATRIX)}), **flags)
