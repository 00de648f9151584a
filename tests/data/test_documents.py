"""What one document is. `train`, `eval` and `score` agree on it."""

import json
import random

import numpy as np
import pytest
from corpora import Prepared, decode, documents, open_corpus, write_files
from hypothesis import given, settings
from hypothesis import strategies as st
from miniatures import joined, prose
from table_files import as_csv, as_json_lines, scored_texts

from transformer_xl.config.corpus_options import CorpusConfig
from transformer_xl.data import documents as documents_module
from transformer_xl.data_utils import file_ids
from transformer_xl.system import text_files
from transformer_xl.system.errors import UserError
from transformer_xl.vocabulary import Vocabulary

LINES = prose(1200)
POEMS = [joined(LINES[start : start + 3]) for start in range(0, 1200, 3)]
ROWS_OF_POEMS = [(number, line) for number, poem in enumerate(POEMS) for line in poem.splitlines()]
SAME_POEMS = {
    "files": ({f"{n:03}.txt": poem.rstrip() for n, poem in enumerate(POEMS)}, {}),
    "JSON Lines": ({"a.jsonl": as_json_lines({"text": poem} for poem in POEMS)}, {}),
    "a JSON array": ({"a.json": json.dumps([{"text": poem} for poem in POEMS], indent=1)}, {}),
    "paragraphs": ({"a.txt": "\n" + "\n \n".join(POEMS)}, {"documents": "paragraphs"}),
    "the default separator": ({"a.txt": "<|endoftext|>\n".join(POEMS)}, {}),
    "that separator in a line": ({"a.txt": "<|endoftext|>".join(map(str.strip, POEMS))}, {}),
    "a given separator": (
        {"a.txt": "%\n" + "%\n\n".join(POEMS) + "%"},
        {"document_separator": "%"},
    ),
    "grouped rows": (
        {"a.csv": as_csv([("poem", "text"), *ROWS_OF_POEMS])},
        {"group_by": ("Poem",)},
    ),
}
BYTES = Vocabulary([str(byte) for byte in range(256)], "byte").with_document_end()


def only_path(folder, files):
    """Returns the one file if there is one, and otherwise the folder."""
    write_files(folder, files)
    return folder / next(iter(files)) if len(files) == 1 else folder


def stripped(texts):
    return [text.rstrip() for text in texts]


@pytest.mark.parametrize("form", SAME_POEMS)
def test_train_reads_the_same_poems_from_every_form(tmp_path, form):
    files, flags = SAME_POEMS[form]
    assert stripped(documents(only_path(tmp_path, files), **flags)) == stripped(POEMS)


@pytest.mark.parametrize("form", SAME_POEMS)
def test_score_reads_the_same_poems_from_every_form(tmp_path, form):
    files, flags = SAME_POEMS[form]
    assert stripped(scored_texts(only_path(tmp_path, files), **flags)) == stripped(POEMS)


@pytest.mark.parametrize("form", SAME_POEMS)
def test_eval_reads_the_same_poems_from_every_form(tmp_path, form):
    files, flags = SAME_POEMS[form]
    pieces = file_ids(only_path(tmp_path, files), BYTES, CorpusConfig(**flags))
    ids = np.concatenate([ids for ids, _ in pieces])
    ends = np.flatnonzero(ids == BYTES.document_end_id) + 1
    assert [decode(BYTES, poem) for poem in np.split(ids, ends)[:-1]] == POEMS


@pytest.mark.parametrize("tokenizer", ["word", "char", "byte", "bpe"])
def test_each_document_ends_in_the_end_of_document_token(tmp_path, tokenizer):
    files, _ = SAME_POEMS["the default separator"]
    prepared = Prepared(write_files(tmp_path, files), tokenizer=tokenizer)
    assert len(prepared.documents()) == 400
    assert all(text in POEMS or "<unk>" in text for text in prepared.documents())


def test_documents_are_shuffled(tmp_path):
    prepared = Prepared(write_files(tmp_path, SAME_POEMS["JSON Lines"][0]), tokenizer="byte")
    places = [POEMS.index(poem) for poem in prepared.documents()[:20]]
    assert places != sorted(places)


def script(episodes):
    rows = [(episode, "Ann", line) for episode, lines in episodes.items() for line in lines]
    return as_csv([("Episode", "Speaker", "Line"), *rows])


SEASONS = {
    "1.csv": script({1: LINES[:5], 2: LINES[5:9]}),
    "2.csv": script({1: LINES[9:12], 2: LINES[12:20]}),
}


def test_documents_files_keeps_the_rows_of_each_table_together_and_in_order(tmp_path):
    found = documents(write_files(tmp_path, SEASONS), documents="files")
    assert stripped(found) == stripped([joined(LINES[:9]), joined(LINES[9:20])])


def test_group_by_gives_a_document_for_each_value_in_each_file(tmp_path):
    found = documents(write_files(tmp_path, SEASONS), group_by=("Episode",))
    expected = [LINES[:5], LINES[5:9], LINES[9:12], LINES[12:20]]
    assert [text.splitlines() for text in found] == expected


def test_the_rows_of_a_group_need_not_follow_each_other(tmp_path):
    rows = [("a", 1, "one"), ("b", 1, "uno"), ("a", 2, "eins"), ("a", 1, "two"), ("b", 1, "dos")]
    write_files(tmp_path, {"a.csv": as_csv([("chat", "day", "text"), *rows])})
    found = documents(tmp_path, group_by=("chat", "day"))
    assert stripped(found) == ["one\ntwo", "uno\ndos", "eins"]


def test_documents_lines_cuts_the_text_of_a_table_too(tmp_path):
    write_files(tmp_path, SAME_POEMS["JSON Lines"][0])
    assert stripped(documents(tmp_path, documents="lines")) == LINES


def test_a_separator_with_a_line_of_its_own_is_none_within_a_line(tmp_path):
    write_files(tmp_path, {"a.txt": "50% off\n%\nall of it\n"})
    assert documents(tmp_path, document_separator="%") == ["50% off\n", "all of it\n"]


def test_a_separator_without_such_a_line_cuts_lines(tmp_path):
    write_files(tmp_path, {"a.txt": "one</s>two</s>"})
    assert documents(tmp_path, document_separator="</s>") == ["one", "two"]


@pytest.mark.parametrize("flags", [{"document_separator": ""}, {"documents": "files"}], ids=str)
def test_the_default_separator_can_be_turned_off(tmp_path, flags):
    files, _ = SAME_POEMS["the default separator"]
    prepared = Prepared(write_files(tmp_path, files), tokenizer="byte", **flags)
    assert prepared.vocabulary.document_end_id is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"group_by": ("Episode",), "files": ("*.txt",)}, "--group_by names no column"),
        ({"group_by": ("Season",), "files": ("1.csv",)}, "no column 'Season'.*--group_by"),
        ({"group_by": ("note",), "files": ("3.csv",)}, "Line 3 .* no value in 'note'"),
        ({"group_by": ("Episode",), "documents": "lines"}, "both say what a document is"),
        ({"document_separator": "===", "files": ("*.txt",)}, "does not occur"),
        (
            {"document_separator": "===", "documents": "lines", "files": ("*.txt",)},
            "does not occur",
        ),
        ({"document_separator": "===", "documents": "files"}, "keeps files whole"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(tmp_path, flags, message):
    write_files(tmp_path, SEASONS | {"a.txt": POEMS[0], "3.csv": "text,note\nHi,a\nHo,\n"})
    with pytest.raises(UserError, match=message):
        documents(tmp_path, **flags)


PARTS = st.sampled_from(["a", "b c", "\n", "\n", "\r\n", " \n", "<|endoftext|>", "%", "é"])
CUTS = [{}, {"documents": "lines"}, {"documents": "paragraphs"}, {"document_separator": "%"}]


@settings(max_examples=60)
@given(st.lists(PARTS, max_size=30), st.sampled_from(CUTS))
def test_documents_do_not_depend_on_where_the_pieces_of_a_file_end(tmp_path_factory, parts, flags):
    text = "x\n%\n" + "x".join(["", *parts]).replace("x\n", "\n", 2)
    path = write_files(tmp_path_factory.getbasetemp(), {"pieces.txt": text}) / "pieces.txt"
    whole = documents(path, **flags)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "_BLOCK_BYTES", 5)
        patch.setattr(documents_module, "_LOOKAHEAD", 16)
        assert documents(path, **flags) == whole


def sorted_names():
    draw = random.Random(0)
    return sorted({"".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=6)) for _ in range(600)})


def test_each_line_of_a_sorted_list_is_a_document(tmp_path):
    write_files(tmp_path, {"names.txt": joined(sorted_names())})
    assert stripped(documents(tmp_path)) == sorted_names()
    assert open_corpus(tmp_path, tokenizer="char").vocabulary().lines_are_documents


def test_documents_files_keeps_a_sorted_list_whole(tmp_path):
    write_files(tmp_path, {"names.txt": joined(sorted_names())})
    assert len(documents(tmp_path, documents="files")) == 1


def test_a_named_split_is_cut_as_the_sorted_training_file_is(tmp_path):
    write_files(tmp_path, {"train.txt": joined(sorted_names()), "valid.txt": "zoe\nann\n"})
    assert documents(tmp_path)[-2:] == ["zoe\n", "ann\n"]


@pytest.mark.parametrize("start", ["[2024-01-02T10:{:02}:{:02}]", "Genesis {}:{}"])
def test_numbered_lines_are_no_list(tmp_path, start):
    log = [f"{start.format(*divmod(n, 60))} {line}" for n, line in enumerate(LINES[:300])]
    assert len(documents(write_files(tmp_path, {"chat.txt": joined(log)}))) == 1


def test_several_fields_are_joined_and_later_commands_remember_them(tmp_path):
    records = [{"prompt": f"Q{n}", "completion": line} for n, line in enumerate(LINES[:300])]
    write_files(tmp_path, {"a.jsonl": as_json_lines(records)})
    Prepared(tmp_path, "--text_field=prompt", "--text_field=completion", tokenizer="byte")
    assert sorted(Prepared(tmp_path).documents()) == sorted(map(joined, map(dict.values, records)))


def test_records_within_one_object_are_documents(tmp_path):
    songs = [{"title": "Silence"}, *({"title": "A", "lyrics": line} for line in LINES)]
    write_files(tmp_path, {"a.json": json.dumps({"artist": "Us", "songs": songs})})
    assert documents(tmp_path, text_field=("songs.lyrics",)) == LINES
