"""The six standard data sets follow the rules of NVIDIA's release."""

import collections
import itertools
import json
import multiprocessing

import numpy as np
import pytest
from corpora import (
    decode,
    encode,
    ids_of,
    open_corpus,
    prepare,
    refusal,
    rows_of,
    snapshot,
    tokens_of,
    write_splits,
)
from miniatures import LM1B_SHARD_COUNT, STANDARD_DATASETS, sentences, write_miniature
from support import ROOT, run_process, shared

from transformer_xl.config.corpus_options import SPLITS
from transformer_xl.data import tfrecord
from transformer_xl.system import text_files
from transformer_xl.system.errors import UserError


def plain_tokens(path, dataset):
    """Returns the tokens of a split, in the slow and obvious way."""
    lines = path.read_bytes().decode().removesuffix("\n").split("\n")
    lower = dataset in ("ptb", "enwik8", "text8")
    end = [] if dataset in ("enwik8", "text8") else ["<eos>"]
    return [word for line in lines for word in (line.lower() if lower else line).split() + end]


@pytest.mark.parametrize("dataset", STANDARD_DATASETS[:-1])
def test_ids_follow_counts_then_first_appearance(tmp_path, monkeypatch, dataset):
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 997)
    folder = write_miniature(dataset, tmp_path)
    tokens = {split: plain_tokens(folder / f"{split}.txt", dataset) for split in SPLITS}
    counted = tokens["train"] if dataset == "wt103" else itertools.chain(*tokens.values())
    ranked = [word for word, _ in collections.Counter(counted).most_common()]
    corpus = open_corpus(folder, dataset=dataset)
    assert corpus.vocabulary().tokens == sorted(ranked, key=lambda word: word != "<eos>")
    assert {split: tokens_of(corpus, split) for split in SPLITS} == tokens
    assert rows_of(corpus.records("test", 1, 16)).tolist() == [ids_of(corpus, "test")]


@pytest.mark.slow
def test_wikitext_2_has_its_published_sizes(tmp_path):
    for path in shared("corpora/wikitext-2").iterdir():
        (tmp_path / path.name).symlink_to(path)
    corpus = open_corpus(tmp_path, dataset="wt2")
    assert (corpus.info.vocab_size, corpus.info.cutoffs) == (33278, ())
    assert [corpus.prepared.splits[split].tokens for split in SPLITS] == [2088628, 217646, 245569]
    raw = (tmp_path / "wiki.valid.tokens").read_text(encoding="utf-8")
    assert encode(corpus.vocabulary(), raw) == ids_of(corpus, "valid")


@pytest.mark.parametrize(("words", "cutoffs"), [(50, []), (20_100, [0, 19997, 20101])])
def test_wt103_gets_cutoffs_that_fit(tmp_path, capsys, words, cutoffs):
    folder = write_splits(tmp_path, " ".join(f"w{n}" for n in range(words)) + "\n")
    assert prepare(folder) == 0
    info = json.loads((folder / "corpus-info.json").read_text())
    assert info == {"vocab_size": words + 1, "cutoffs": cutoffs, "dataset": "wt103"}
    assert f"do not fit a vocabulary of {words + 1}" in capsys.readouterr().err


@pytest.mark.parametrize("train", ["a b c\n", "a <unk> b\n"])
def test_a_word_that_training_never_saw_is_unknown(tmp_path, capsys, train):
    folder = write_splits(tmp_path, train, test="a zebra b\n")
    assert prepare(folder, dataset="wt103", eval_batch_size=1) == 0
    assert "test: 4 tokens, 1 unknown (25.00%)" in capsys.readouterr().err
    assert tokens_of(open_corpus(folder), "test") == ["a", "<unk>", "b", "<eos>"]


def test_only_lf_ends_a_line_of_a_standard_data_set(tmp_path):
    corpus = open_corpus(write_splits(tmp_path, "a\rb\r\nc"), dataset="wt2")
    assert tokens_of(corpus, "train") == ["a", "b", "<eos>", "c", "<eos>"]


def test_a_dataset_that_contradicts_the_corpus_is_refused(tmp_path):
    assert prepare(write_miniature("wt103", tmp_path)) == 0
    before = snapshot(tmp_path)
    with pytest.raises(UserError, match=r"--dataset=enwik8 contradicts .*corpus-info\.json"):
        open_corpus(tmp_path, dataset="enwik8")
    assert snapshot(tmp_path) == before


def test_the_refusal_of_nvidias_mistaken_flag_advises_deleting_nothing(tmp_path):
    assert prepare(write_miniature("wt103", tmp_path)) == 0
    message = refusal(tmp_path, dataset="enwik8")
    assert "Leave the flag out" in message
    assert "delet" not in message.lower()


@pytest.mark.slow
def test_data_utils_is_the_prepare_command(tmp_path, monkeypatch):
    flags = ["--tgt_len=8", "--train_batch_size=8", "--batch_chunk=2", "--eval_batch_size=0"]
    flags += ["--valid_batch_size=0", "--use_tpu", "--num_core_per_host=2", "--data_dir"]
    run_process("prepare", *flags, write_miniature("wt103", tmp_path / "a"))
    monkeypatch.setattr("support.MAIN", ROOT / "tf" / "data_utils.py")
    run_process(*flags, write_miniature("wt103", tmp_path / "b"))
    a, b = ({p.name: p.read_bytes() for p in tmp_path.glob(f"{x}/tfrecords/*")} for x in "ab")
    assert a == b
    assert set(a) == {"train.bsz-4.tlen-8.tfrecords", "record_info-train.bsz-4.tlen-8.json"}


LM1B_FLAGS = {"dataset": "lm1b", "train_batch_size": 1, "valid_batch_size": 2, "tgt_len": 64}


def test_lm1b_shards_hold_their_sentences_shuffled(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 101)
    folder = write_miniature("lm1b", tmp_path)
    assert prepare(folder, **LM1B_FLAGS, eval_batch_size=0, num_shuffle=2) == 0
    corpus = open_corpus(folder)
    vocabulary = corpus.vocabulary()
    assert vocabulary.tokens[:3] == ["<S>", "</S>", "<UNK>"]
    assert ids_of(corpus, "valid") == ids_of(corpus, "test")
    assert len(list(folder.glob("tfrecords/train-*"))) == 2 * LM1B_SHARD_COUNT

    orders = []
    for shuffle in range(2):
        path = folder / f"tfrecords/train-001-{shuffle:02}.bsz-1.tlen-64.tfrecords"
        steps = [tfrecord.decode_examples([e]) for e in tfrecord.split_records(path.read_bytes())]
        inputs, labels = np.concatenate(steps, axis=-1)[:, 0]
        ids = [*inputs, labels[-1]]
        words = " ".join(map(vocabulary.tokens.__getitem__, ids))
        orders.append(words.removeprefix("<S> ").removesuffix(" <S>").split(" <S> <S> "))
    expected = [line.replace("<unk>", "<UNK>") for line in sentences(130, seed=2)]
    assert sorted(orders[0]) == sorted(orders[1]) == sorted(expected)
    assert expected != orders[0] != orders[1]


def test_lm1b_is_read_in_a_seeded_order_that_resumes(tmp_path):
    train = open_corpus(write_miniature("lm1b", tmp_path), dataset="lm1b").records("train", 4, 64)

    def read(start, seed):
        batches = train.batches(start, repeat=True, seed=seed)
        return [b.inputs.tolist() for b in itertools.islice(batches, 2 * train.num_batch - start)]

    two_epochs = read(0, seed=1)
    first = two_epochs[: train.num_batch]
    second = two_epochs[train.num_batch :]
    assert first != second and sorted(first) == sorted(second)
    assert read(0, seed=2) != two_epochs
    for start in (7, train.num_batch + 13):
        assert read(start, seed=1) == two_epochs[start:]


@pytest.mark.parametrize("dataset", ["wt2", "lm1b"])
def test_a_command_that_reads_gets_each_training_token_once(tmp_path, dataset):
    folder = write_miniature(dataset, tmp_path)
    assert prepare(folder, **LM1B_FLAGS | {"dataset": dataset}, eval_batch_size=0) == 0
    corpus = open_corpus(folder, read_only=True)
    assert rows_of(corpus.records("train", 1, 64)).tolist() == [ids_of(corpus, "train")]


@pytest.mark.slow
def test_lm1b_does_not_depend_on_the_number_of_processes(tmp_path):
    written = []
    for processes in (1, 2):
        folder = write_miniature("lm1b", tmp_path / str(processes))
        flags = [f"--{name}={value}" for name, value in LM1B_FLAGS.items()]
        run_process(
            "prepare", *flags, "--eval_batch_size=0", "--num_procs", processes, "--data_dir", folder
        )
        written.append({path.name: path.read_bytes() for path in folder.glob("tfrecords/*")})
    assert len(written[0]) == 4 * LM1B_SHARD_COUNT + 3
    assert written[0] == written[1]


def test_num_procs_works_where_a_process_cannot_fork(tmp_path, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: ["spawn"])
    folder = write_miniature("lm1b", tmp_path)
    assert prepare(folder, **LM1B_FLAGS, eval_batch_size=0, num_procs=2) == 0
    assert len(list(folder.glob("tfrecords/train-*"))) == 4 * LM1B_SHARD_COUNT


@pytest.mark.parametrize(
    ("dataset", "raw", "readable"),
    [
        ("ptb", "The CAT\nsees", "the cat\nsees"),
        ("text8", "The cat,\n1 dog", "the cat one dog"),
        ("enwik8", "The café\n.", "The café."),
        ("lm1b", "The cat sees.\nA dog, and zebras", "The cat sees.\nA dog, and <UNK>"),
    ],
)
def test_raw_text_follows_the_data_sets_conventions(tmp_path, dataset, raw, readable):
    corpus = open_corpus(write_miniature(dataset, tmp_path), dataset=dataset)
    vocabulary = corpus.vocabulary()
    assert decode(vocabulary, np.array(encode(vocabulary, raw))) == readable
    by_byte = dataset in ("text8", "enwik8")
    assert (vocabulary.eos_id is None) == by_byte
    size = len(ids_of(corpus, "valid")) if by_byte else (tmp_path / "valid.txt").stat().st_size
    assert corpus.text_bytes("valid") == size
