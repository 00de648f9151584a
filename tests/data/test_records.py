"""Records: NVIDIA's format, reading from anywhere, and damage."""

import contextlib
import itertools
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from corpora import (
    NO_RECORDS,
    copy_reference,
    decode,
    ids_of,
    open_corpus,
    prepare,
    rows_of,
    snapshot,
    write_splits,
)
from hypothesis import given
from hypothesis import strategies as st
from miniatures import joined, prose, write_miniature
from support import ROOT, shared

from transformer_xl.data import batches, id_files, tfrecord
from transformer_xl.system.errors import UserError


@pytest.fixture
def small_blocks(monkeypatch):
    """So that small corpora, too, cross the edges of blocks."""
    monkeypatch.setattr(batches, "_BLOCK_TOKENS", 100)


@pytest.fixture
def folder(tmp_path, small_blocks):
    return write_miniature("wt2", tmp_path / "wikitext-2")


def write_train(folder, size, length, **flags):
    flags = NO_RECORDS | {"train_batch_size": size, "tgt_len": length} | flags
    assert prepare(folder, **flags) == 0


def same(batches, others):
    pairs = list(zip(batches, others, strict=True))
    return bool(pairs) and all(np.array_equal(a, b) for a, b in pairs)


@given(st.data(), st.integers(1, 4), st.integers(2, 200), st.integers(1, 70))
def test_decoding_undoes_encoding(data, height, width, tgt_len):
    ids = st.sampled_from([0, 1, 108, 127, 128, 255, 16383, 16384, 20000])
    pattern = data.draw(st.lists(ids, min_size=1, max_size=30))
    rows = np.resize(pattern, (height, width))
    examples = tfrecord.split_records(tfrecord.RecordEncoder(20001).encode(rows, tgt_len))
    steps = [
        tfrecord.decode_examples(examples[i : i + height]) for i in range(0, len(examples), height)
    ]
    assert np.array_equal(np.hstack([inputs for inputs, _ in steps]), rows[:, :-1])
    assert np.array_equal(np.hstack([labels for _, labels in steps]), rows[:, 1:])


@pytest.mark.slow
def test_tensorflow_reads_our_records(tmp_path):
    import tensorflow as tf

    rows = np.random.default_rng(0).integers(2**22, size=(3, 401)) >> np.arange(401) % 22
    path = tmp_path / "ours.tfrecords"
    path.write_bytes(tfrecord.RecordEncoder(2**22).encode(rows, 400))
    written = list(tf.data.TFRecordDataset(str(path)).as_numpy_iterator())
    for row, record in zip(rows.tolist(), written, strict=True):
        features = tf.train.Example.FromString(record).features.feature
        assert list(features["inputs"].int64_list.value) == row[:-1]
        assert list(features["labels"].int64_list.value) == row[1:]
    assert np.array_equal(tfrecord.decode_examples(written)[0], rows[:, :-1])


def test_we_write_what_nvidias_release_wrote(tmp_path, small_blocks):
    reference = shared("reference/corpus")
    ours = copy_reference(tmp_path)
    shutil.rmtree(ours / "tfrecords")
    (ours / "corpus-info.json").unlink()
    paths = sorted(reference.glob("tfrecords/*.tfrecords"))
    assert paths
    for path in paths:
        split, size, length = re.match(r"(\w+)\.bsz-(\d+)\.tlen-(\d+)", path.name).groups()
        sizes = {"train_batch_size": 0, "valid_batch_size": 0, "eval_batch_size": 0}
        sizes[f"{split.replace('test', 'eval')}_batch_size"] = size
        assert prepare(ours, dataset="wt2", tgt_len=length, num_passes=1, **sizes) == 0
        for name in (f"tfrecords/record_info-{path.stem}.json", "corpus-info.json"):
            assert (ours / name).read_bytes() == (reference / name).read_bytes()
        mine = tfrecord.split_records((ours / "tfrecords" / path.name).read_bytes())
        for a, b in zip(mine, tfrecord.split_records(path.read_bytes()), strict=True):
            # NVIDIA's release puts the two features in either order.
            inputs_first = b.index(b"inputs") < b.index(b"labels")
            assert (
                a == b
                if inputs_first
                else same(tfrecord.decode_examples([a]), tfrecord.decode_examples([b]))
            )


def test_nvidias_records_are_read_as_they_are(tmp_path):
    folder = copy_reference(tmp_path)
    (folder / "cache.pkl").write_bytes(b"not even a pickle")
    before = snapshot(folder)
    corpus = open_corpus(folder / "tfrecords")
    assert rows_of(corpus.records("test", 1, 32)).tolist() == [ids_of(corpus, "test")]
    assert len(corpus.vocabulary()) == corpus.info.vocab_size == 4190
    assert before.items() <= snapshot(folder).items()


@pytest.fixture
def bare_records(tmp_path):
    folder = copy_reference(tmp_path)
    for path in folder.glob("*.txt"):
        path.unlink()
    return folder


def test_records_work_without_their_text(bare_records):
    corpus = open_corpus(bare_records)
    assert corpus.vocabulary() is None
    assert corpus.records("train", 120, 37).num_batch == 5


def test_without_the_text_a_missing_shape_names_those_that_are_there(bare_records):
    with pytest.raises(UserError, match=r"no text.*valid\.bsz-2\.tlen-16"):
        open_corpus(bare_records).records("valid", 3, 16)


def test_an_id_beyond_the_vocabulary_is_refused(bare_records):
    info = {"vocab_size": 100, "cutoffs": [], "dataset": "wt2"}
    (bare_records / "corpus-info.json").write_text(json.dumps(info), "utf-8")
    with pytest.raises(UserError, match=r"test\.bsz-1\.tlen-32\.tfrecords holds the id \d+"):
        open_corpus(bare_records).records("test", 1, 32)


@pytest.mark.parametrize("passes", [1, 3])
def test_records_of_unknown_origin_are_compared_with_the_text(folder, passes):
    flags = {"train_batch_size": 7, "tgt_len": 9, "num_passes": passes, "eval_batch_size": 0}
    assert prepare(folder, **flags) == 0
    before = snapshot(folder / "tfrecords")
    shutil.rmtree(folder / "txl-prepared")
    assert open_corpus(folder).records("train", 7, 9).num_batch > 0

    shutil.rmtree(folder / "txl-prepared")
    text = (folder / "train.txt").read_text(encoding="utf-8")
    edited = text[:5000] + text[5000:].replace("The cat", "cat The", 1)  # The same counts.
    (folder / "train.txt").write_text(edited, encoding="utf-8")
    with pytest.raises(UserError, match="does not hold the ids of the text"):
        open_corpus(folder).records("train", 7, 9)
    assert snapshot(folder / "tfrecords") == before


def test_without_records_a_run_gets_two_rotated_epochs(folder):
    corpus = open_corpus(folder)
    ids = np.array(ids_of(corpus, "train"))
    passes = rows_of(corpus.records("train", 2, 11))
    assert [path.name for path in folder.iterdir() if path.suffix != ".txt"] == ["txl-prepared"]
    for rotated in passes:
        assert any(np.array_equal(np.roll(ids, shift), rotated) for shift in range(len(ids)))
    assert not np.array_equal(*passes)


def test_the_seed_fixes_the_rotations(tmp_path):
    def rows(name, seed):
        corpus = open_corpus(write_miniature("wt2", tmp_path / name), seed)
        return rows_of(corpus.records("train", 4, 8)).tolist()

    assert rows("a", 1) == rows("b", 1) != rows("c", 2)


def test_reading_starts_anywhere_and_wraps_around(folder):
    train = open_corpus(folder).records("train", 4, 6)
    one_epoch = list(train.batches())
    count = train.num_batch
    assert len(one_epoch) == count
    assert one_epoch[0].inputs.dtype == one_epoch[0].labels.dtype == np.int32
    assert one_epoch[0].inputs.shape == (4, 6) != one_epoch[-1].inputs.shape
    for start in (1, 2, 3, 4, count - 1, count, 5 * count - 2):
        batches = itertools.islice(train.batches(start, repeat=True), 9)
        assert same(batches, [one_epoch[(start + step) % count] for step in range(9)])
    assert same(train.batches(count - 2), one_epoch[-2:])
    assert list(train.batches(count)) == []


def test_a_rank_gets_every_nth_row(folder):
    valid = open_corpus(folder).records("valid", 6, 5)
    for rank in range(3):
        expected = [(inputs[rank::3], labels[rank::3]) for inputs, labels in valid.batches(2)]
        assert same(valid.batches(2, rank=rank, ranks=3), expected)
    with pytest.raises(UserError, match="4 ranks"):
        next(valid.batches(ranks=4))


DAMAGE = {
    "cut within a record": lambda data: data[:-7],
    "cut between records": lambda data: data[: 16 + data[0]],
    "emptied": lambda data: b"",
    "one bit late in the file": lambda data: data[:-6] + bytes([data[-6] ^ 1]) + data[-5:],
    "other content": lambda data: b"hello world " * 50,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named_with_how_to_rebuild_it(folder, damage):
    write_train(folder, 1, 8, num_passes=2)
    path = folder / "tfrecords/train.bsz-1.tlen-8.tfrecords"
    good = path.read_bytes()
    path.write_bytes(DAMAGE[damage](good))
    with pytest.raises(UserError, match=r"train\.bsz-1\.tlen-8\.tfrecords is .*Delete it"):
        open_corpus(folder).records("train", 1, 8)
    path.unlink()
    assert open_corpus(folder).records("train", 1, 8).num_batch
    write_train(folder, 1, 8, num_passes=2)
    assert path.read_bytes() == good


def test_a_short_split_names_the_largest_batch_that_fits(tmp_path):
    corpus = open_corpus(write_splits(tmp_path, "a b c d e f g h\n"))
    with pytest.raises(UserError, match=r"valid split .* largest batch size that fits is 4\."):
        corpus.records("valid", 5, 10)
    assert rows_of(corpus.records("valid", 4, 10)).shape == (4, 2)


def test_a_read_only_corpus_is_left_alone(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert prepare(folder, dataset="custom", tokenizer="char", eval_batch_size=2, tgt_len=8) == 0
    folder.chmod(0o555)
    before = snapshot(folder)
    corpus = open_corpus(folder)
    assert corpus.vocabulary().kind == "char"
    assert rows_of(corpus.records("test", 2, 8)).size == corpus.tokens("test") // 2 * 2
    write_train(folder, 3, 8, num_passes=3)
    assert open_corpus(folder).records("train", 3, 8).passes == 3
    assert list(tmp_path.glob("cache/**/train.bsz-3.tlen-8.tfrecords"))
    assert tmp_path / "cache" in open_corpus(folder, tokenizer="byte").prepared.folder.parents
    assert "as the corpus is read-only" in capsys.readouterr().err
    assert snapshot(folder) == before


@pytest.mark.slow
def test_many_processes_make_everything_once(folder):
    script = (
        "import sys; from corpora import open_corpus, rows_of;"
        "from transformer_xl.system.console import start_logging; start_logging();"
        "print(rows_of(open_corpus(sys.argv[1]).records('train', 4, 8)).sum())"
    )
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    path = f"import sys; sys.path += {[str(ROOT / 'tests/helpers')]};"
    ranks = [
        subprocess.Popen([sys.executable, "-c", path + script, folder], **options) for _ in "abc"
    ]
    sums, logs = zip(*(rank.communicate(timeout=120) for rank in ranks), strict=True)
    assert [rank.returncode for rank in ranks] == [0, 0, 0], logs
    assert len(set(sums)) == 1
    assert "".join(logs).count("Preparing") == 1


@given(st.binary(max_size=12), st.integers(0, 200), st.integers(0, 12), st.booleans())
def test_no_bytes_make_the_parser_fail_in_another_way(tmp_path_factory, junk, at, cut, resealed):
    """`resealed` damage is under a right checksum, so that it reaches the decoder."""
    data = tfrecord.RecordEncoder(300).encode(np.arange(280, 298).reshape(2, 9), 4)
    if resealed:
        first, *rest = tfrecord.split_records(data)
        examples = [first[: at % 60] + junk + first[at % 60 + cut :], *rest]
        seals = [(len(e).to_bytes(12, "little"), tfrecord._masked_checksum(e)) for e in examples]
        data = b"".join(
            h + e + c.to_bytes(4, "little") for e, (h, c) in zip(examples, seals, strict=True)
        )
    else:
        data = data[:at] + junk + data[at + cut :]
    path = tmp_path_factory.getbasetemp() / "fuzzed.tfrecords"
    path.write_bytes(data)
    with contextlib.suppress(UserError):
        file = tfrecord.RecordFile(path, batches.BatchShape("test", 2, 4))
        for inputs, labels in file.batches(0, slice(None), 300):
            assert inputs.shape == labels.shape and inputs.shape[0] == 2
            assert 0 <= min(inputs.min(), labels.min()) <= max(inputs.max(), labels.max()) < 300


@pytest.mark.parametrize("shape", [(1, 7), (4, 6), (5, 1), (3, 5000)])
def test_batches_straight_from_the_ids_are_those_of_the_records(folder, shape):
    direct = open_corpus(folder, 3).records("train", *shape)
    write_train(folder, *shape, num_passes=2, seed=3)
    written = open_corpus(folder, 4).records("train", *shape)  # Only records ignore the seed.
    assert direct.num_batch == written.num_batch
    start = written.num_batch // 2
    assert same(direct.batches(start), written.batches(start))


def test_each_epoch_has_its_own_rotation(tmp_path):
    corpus = open_corpus(write_splits(tmp_path, " ".join(f"w{n}" for n in range(99))))
    records = corpus.rotations(4, 6)
    ids = np.array(ids_of(corpus, "train"))
    following = dict(zip(ids, np.roll(ids, -1), strict=True))

    def read(start=0, seed=1, **share):
        batches = records.batches(start, repeat=True, seed=seed, **share)
        return np.array(list(itertools.islice(batches, 3 * records.num_batch - start)))

    batches = read()
    assert batches.shape == (12, 2, 4, 6)
    assert np.array_equal(np.vectorize(following.get)(batches[:, 0]), batches[:, 1])
    for one_epoch in np.split(batches, 3):
        assert np.array_equal(one_epoch[1:, 0, :, 0], one_epoch[:-1, 1, :, -1])
        assert len(np.unique(one_epoch[:, 0])) == 96
    assert len(set(batches[::4, 0, 0, 0])) == 3 and not np.array_equal(read(seed=2), batches)
    assert np.array_equal(read(5, rank=1, ranks=2), batches[5:, :, 1::2])


@pytest.mark.parametrize("most", [2**16, 20])
def test_each_epoch_has_whole_documents_in_its_own_order(tmp_path, monkeypatch, most):
    monkeypatch.setattr(id_files, "_MAX_SHUFFLED", most)
    lines = prose(200)
    folder = write_splits(tmp_path, joined(lines))
    corpus = open_corpus(folder, documents="lines")
    direct = corpus.records("train", 2, 50)
    # The rotation cuts one document in two.
    first, second = (decode(corpus.vocabulary(), row).splitlines()[1:-1] for row in rows_of(direct))
    for order in (first, second):
        assert len(set(order) & set(lines)) == len(order) >= 198
    assert (
        len(set(itertools.pairwise(first)) - set(itertools.pairwise(second))) > min(most, 300) / 2
    )

    write_train(folder, 2, 50, documents="lines", num_passes=2)
    shutil.rmtree(folder / "txl-prepared/indexes")  # The records are then known by their content.
    written = open_corpus(folder, seed=4).records("train", 2, 50)
    assert same(direct.batches(), written.batches())
