"""Several commands on one corpus: none harms another, or a file that is not its own."""

import shutil

import pytest
from corpora import (
    Prepared,
    all_ids,
    copy_reference,
    everything_in,
    ids_of,
    open_corpus,
    prepare,
    rows_of,
    snapshot,
    write_files,
)
from miniatures import sentences, write_miniature

from transformer_xl.data.readers import fasta, registry

TEXT = "".join(f"{line}\n" for line in sentences(200))
TRAIN = {"eval_batch_size": 0, "valid_batch_size": 0, "train_batch_size": 4, "tgt_len": 8}


@pytest.fixture
def book(tmp_path):
    return write_files(tmp_path, {"text/book.txt": TEXT}) / "text/book.txt"


def train_rows(path, seed=0, **flags):
    return rows_of(open_corpus(path, seed, **flags).records("train", 4, 8)).tolist()


def test_a_live_run_is_undisturbed(book):
    assert prepare(book, tokenizer="byte", **TRAIN) == 0
    live = open_corpus(book)
    reading = [live.records("train", 4, 8), live.records("valid", 2, 8), live.rotations(4, 8)]
    expected = [rows_of(records).tolist() for records in reading]
    assert prepare(book, seed=5, **TRAIN) == prepare(book, tokenizer="char", **TRAIN) == 0
    book.write_text(TEXT.upper(), encoding="utf-8")
    assert prepare(book, tokenizer="byte", **TRAIN) == 0
    assert [rows_of(records).tolist() for records in reading] == expected
    assert live.vocabulary().kind == "byte"


def test_two_tokenizers_live_side_by_side_with_their_records(book, capsys):
    assert prepare(book, tokenizer="byte", seed=3, **TRAIN) == 0
    first = open_corpus(book)
    rows = train_rows(book)
    assert prepare(book, tokenizer="char", **TRAIN) == 0
    capsys.readouterr()
    assert open_corpus(book).vocabulary().kind == "char"
    assert train_rows(book, tokenizer="byte") == rows
    assert train_rows(book, model=first.vocabulary(), recorded=first.settings()) == rows
    assert "Preparing" not in capsys.readouterr().err


def test_a_file_is_prepared_again_once_its_suffix_names_another_reader(tmp_path):
    write_files(tmp_path, {"a.txt": "".join(f">{n}\nGATTACA{n}\n" for n in range(99))})
    assert ">" in open_corpus(tmp_path, tokenizer="char").vocabulary().tokens
    (tmp_path / "a.txt").rename(tmp_path / "a.fasta")
    assert ">" not in open_corpus(tmp_path, tokenizer="char").vocabulary().tokens


def test_a_file_is_prepared_again_once_a_new_reader_takes_its_suffix(tmp_path, monkeypatch):
    write_files(tmp_path, {"a.pep": "".join(f">{n}\nMKVLA{n}\n" for n in range(99))})
    assert ">" in open_corpus(tmp_path, tokenizer="char").vocabulary().tokens
    peptides = registry.FileFormat("peptides", (".pep",), fasta.read)
    monkeypatch.setattr(registry, "FORMATS", [*registry.FORMATS, peptides])
    assert ">" not in open_corpus(tmp_path, tokenizer="char").vocabulary().tokens


def test_a_run_does_not_depend_on_the_runs_before(book, tmp_path):
    fresh = shutil.copytree(book.parent, tmp_path / "fresh") / book.name
    other = shutil.copytree(book.parent, tmp_path / "other") / book.name
    assert train_rows(book, 0) != train_rows(book, 1) == train_rows(fresh, 1)
    train_rows(other, tokenizer="char", cutoffs=(5,))
    assert train_rows(other, 1) == train_rows(fresh, 1)
    assert open_corpus(other, tokenizer="char").info.cutoffs == ()


def test_records_that_prepare_wrote_serve_every_seed(book):
    assert prepare(book, num_passes=3, **TRAIN) == 0
    assert train_rows(book, 0) == train_rows(book, 1)
    assert open_corpus(book).records("train", 4, 8).passes == 3


def test_subwords_of_wikitext_leave_its_words_alone(tmp_path):
    folder = write_miniature("wt2", tmp_path / "wikitext-2")
    for _ in range(2):
        assert open_corpus(folder, tokenizer="bpe").vocabulary().kind == "bpe"
        assert open_corpus(folder).info.dataset == "wt2"


@pytest.mark.parametrize("prepared", [False, True])
def test_reading_leaves_no_trace_and_a_refusal_changes_no_file(book, prepared):
    if prepared:
        assert prepare(book, **TRAIN) == 0
        book.write_text(TEXT + "more\n", encoding="utf-8")
    before = everything_in(book.parent)
    corpus = open_corpus(book, read_only=True)
    assert rows_of(corpus.records("test", 1, 8)).tolist() == [ids_of(corpus, "test")]
    assert corpus.records("train", 4, 8).num_batch
    assert prepare(book, **TRAIN, num_passes=3_000_000) == 1
    assert everything_in(book.parent) == before
    assert prepare(book, tokenizer="char", **TRAIN | {"valid_batch_size": 9999}) == 1
    assert prepare(book, cutoffs=9999) == 1
    assert before[0].items() <= snapshot(book.parent).items()
    assert open_corpus(book).vocabulary().kind == "word"


def test_ids_are_written_once_and_never_edited(book):
    folder = Prepared(book, **TRAIN).folder
    before = {path: path.stat().st_ctime_ns for path in [folder, *folder.iterdir()]}
    book.touch()
    assert Prepared(book, tokenizer="char", **TRAIN).folder != folder
    again = Prepared(book, tokenizer="word", **TRAIN)
    assert again.folder == folder and "Preparing" not in again.log
    book.write_text(TEXT + "more\n", encoding="utf-8")
    assert "again, because its text has changed" in Prepared(book).log
    assert not list(book.parent.glob("*/tfrecords/*"))
    assert {path: path.stat().st_ctime_ns for path in before} == before


def test_records_that_cannot_fit_are_refused(book, monkeypatch, capsys):
    usage = shutil.disk_usage(book)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert prepare(book, num_passes=1000, **TRAIN) == 1
    assert "lower --num_passes" in capsys.readouterr().err
    assert prepare(book, num_passes=10, **TRAIN) == 0


def test_nvidias_files_are_never_replaced(tmp_path, capsys):
    folder = copy_reference(tmp_path)
    before = snapshot(folder)
    flags = TRAIN | {"tgt_len": 16}
    open_corpus(folder).records("train", 4, 16)
    assert prepare(folder, num_passes=1, **flags) == prepare(folder, tokenizer="char", **flags) == 0
    assert before.items() <= snapshot(folder).items()
    assert prepare(folder, num_passes=2, **flags) == 1
    assert "Delete it first" in capsys.readouterr().err

    text = (folder / "train.txt").read_text(encoding="utf-8")
    (folder / "train.txt").write_text(text + " the \n" * 9, encoding="utf-8")
    edited = open_corpus(folder)
    assert rows_of(edited.records("train", 4, 16)).size == 2 * edited.tokens("train") // 4 * 4
    assert all(path.read_bytes() == before[path] for path in before if path.name != "train.txt")
    (folder / "tfrecords/train.bsz-4.tlen-16.tfrecords").unlink()
    assert prepare(folder, num_passes=2, **flags) == 0


def test_records_without_their_info_are_not_written_over(tmp_path):
    folder = copy_reference(tmp_path)
    (folder / "tfrecords/record_info-train.bsz-4.tlen-16.json").unlink()
    before = snapshot(folder)
    assert open_corpus(folder).records("train", 4, 16).passes == 2
    assert prepare(folder, **TRAIN | {"tgt_len": 16}) == 1
    assert before.items() <= snapshot(folder).items()


@pytest.mark.parametrize("name", ["train-000.ids", "test-000.ids", "vocabulary.txt"])
def test_damaged_ids_are_noticed(book, capsys, name):
    path = Prepared(book).folder / name
    good = all_ids(open_corpus(book))
    data = path.read_bytes()
    path.write_bytes(data[:40] + bytes([data[40] ^ 1]) + data[41:])
    assert all_ids(open_corpus(book)) == good
    assert "are damaged" in capsys.readouterr().err
    assert path.read_bytes() == data


def test_paths_may_start_at_home(book, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(book.parent))
    words = ["<unk>", *sorted(set(TEXT.split()) - {"<unk>"})]
    write_files(book.parent, {"words.txt": "\n".join(words)})
    assert prepare("~/book.txt", vocabulary="~/words.txt") == 0
    assert open_corpus("~/book.txt").vocabulary().tokens == [*words, "<eos>"]
