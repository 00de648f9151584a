"""The corpora that earlier releases prepared, with the models that were trained on them."""

import json
import shutil
from typing import NamedTuple

import numpy as np
import pytest
from corpora import Prepared, all_ids, open_corpus, rows_of, text_of, unpack_release, write_files
from miniatures import joined, prose

from transformer_xl.checkpoints.model_folder import ModelFolder
from transformer_xl.config.corpus_options import SPLITS
from transformer_xl.system.errors import UserError
from transformer_xl.vocabulary import Vocabulary

RELEASED = {  # For each model, its text and the folder of its ids.
    "8ffd9e1/word": ("word.txt", "word.txt.prepared/txl-prepared/tokens"),
    "8ffd9e1/char": ("char.txt", "char.txt.prepared/txl-prepared/tokens"),
    "db31764/word": ("wiki.txt", "wiki.txt.prepared/txl-prepared/tokens"),
    "db31764/table": ("lines.csv", "lines.csv.prepared/txl-prepared/tokens"),
    "db31764/auto": ("books", "books/txl-prepared/tokens"),
    "db31764/char": ("books", "books/txl-prepared/tokens-26a0d424ed22"),
    "cf7ba3f/word": ("wiki.txt", "wiki.txt.prepared/txl-prepared/tokens-f449acf4921f"),
    "cf7ba3f/table": ("lines.csv", "lines.csv.prepared/txl-prepared/tokens-0254ab8f9280"),
    "cf7ba3f/auto": ("books", "books/txl-prepared/tokens-68247f0991de"),
    "cf7ba3f/char": ("books", "books/txl-prepared/tokens-d828573319e9"),
}
WITHOUT_A_RECORD = [name for name in RELEASED if name.startswith("8ffd9e1")]
ON_A_FOLDER = [name for name, (text, _) in RELEASED.items() if text == "books"]


class Released(NamedTuple):
    text: object
    ids_folder: object
    stored_ids: list
    model: dict


@pytest.fixture
def released(name, tmp_path):
    release, model_name = name.split("/")
    folder = ModelFolder(unpack_release(release, tmp_path) / model_name)
    text, ids_folder = (tmp_path / path for path in RELEASED[name])
    stored = [np.fromfile(ids_folder / f"{split}-000.ids", "<i4").tolist() for split in SPLITS]
    recorded = folder.description().corpus["settings"] | {"path": str(text)}
    return Released(text, ids_folder, stored, {"model": folder.vocabulary(), "recorded": recorded})


@pytest.mark.parametrize("name", RELEASED)
def test_a_model_keeps_its_ids_when_its_corpus_is_prepared_anew(released):
    Prepared(released.text, tokenizer=released.model["model"].kind)
    assert all_ids(open_corpus(released.text, **released.model)) == released.stored_ids


@pytest.mark.parametrize("name", ["8ffd9e1/word", "8ffd9e1/char", "db31764/word"])
def test_a_model_keeps_its_records_when_prepare_writes_others_of_their_shape(released):
    def training_rows():
        return rows_of(open_corpus(released.text, 2, **released.model).records("train", 4, 16))

    before = training_rows()
    Prepared(released.text, train_batch_size=4, tgt_len=16, tokenizer=released.model["model"].kind)
    assert np.array_equal(training_rows(), before)


@pytest.mark.parametrize("name", RELEASED)
def test_a_new_run_reads_the_text_by_todays_rules(released):
    prepared = Prepared(released.text, tokenizer=released.model["model"].kind)
    assert prepared.folder != released.ids_folder


@pytest.mark.parametrize("read_only", [True, False])
@pytest.mark.parametrize("name", sorted(RELEASED.keys() - WITHOUT_A_RECORD))
def test_deleted_ids_come_back_exactly(released, read_only):
    shutil.rmtree(released.ids_folder.parent)
    corpus = open_corpus(released.text, **released.model, read_only=read_only)
    assert all_ids(corpus) == released.stored_ids


@pytest.mark.parametrize("name", WITHOUT_A_RECORD)
def test_deleted_ids_that_cannot_be_checked_are_not_made_again(released):
    shutil.rmtree(released.ids_folder.parent)
    with pytest.raises(UserError, match=r"splits are unknown.*--warm_start_path"):
        open_corpus(released.text, **released.model)


@pytest.mark.parametrize("name", ["db31764/word", "cf7ba3f/word", "8ffd9e1/char", "cf7ba3f/char"])
def test_a_run_goes_on_with_a_grown_text_and_holds_out_what_it_did(released):
    last_file = max(released.text.glob("part*.txt")) if released.text.is_dir() else released.text
    last_file.write_bytes(last_file.read_bytes() + b"\n" + b"and the tale goes on\n" * 20)
    corpus = open_corpus(released.text, **released.model)
    train, *held_out = all_ids(corpus)
    assert held_out == released.stored_ids[1:]
    assert len(train) > len(released.stored_ids[0])
    assert text_of(corpus, "valid")[20:120] not in text_of(corpus, "train")


@pytest.mark.parametrize("name", ON_A_FOLDER)
def test_a_run_keeps_its_ids_although_todays_rules_would_read_its_folder_otherwise(released):
    # The release left a table beside plain text out, and today it would be read.
    rows = joined(["id,text", *(f"{n},{line}" for n, line in enumerate(prose(9)))])
    write_files(released.text, {"posts.csv": rows})
    manifest = released.ids_folder / "manifest.json"
    manifest.write_bytes(manifest.read_bytes())  # As if the table had been there all along.
    assert all_ids(open_corpus(released.text, **released.model)) == released.stored_ids


@pytest.mark.parametrize("name", ["cf7ba3f/char"])
def test_stored_ids_are_used_when_their_text_is_gone(released):
    for path in released.text.glob("*.txt"):
        path.unlink()
    assert all_ids(open_corpus(released.text, tokenizer="char")) == released.stored_ids


def test_raw_prose_that_the_first_release_took_for_wikitext_keeps_its_spacing(tmp_path):
    Vocabulary.from_words(["<eos>", "the", "fox.", "well,"], style="wikitext").save(tmp_path)
    saved = json.loads((tmp_path / "vocabulary.json").read_bytes())
    first_version = {key: saved[key] for key in ("kind", "style", "lower_case", "fingerprint")}
    write_files(tmp_path, {"vocabulary.json": json.dumps(first_version | {"version": 1})})
    assert Vocabulary.load(tmp_path).style == "plain"
