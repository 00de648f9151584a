"""What the tests of corpora share: writing small ones, and looking inside them."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
from support import as_flags, run_here, shared

from transformer_xl import main
from transformer_xl.config.corpus_options import SPLITS, CorpusConfig, DataPaths
from transformer_xl.data.corpus_files import find_corpus_files
from transformer_xl.data.read_corpus import read_corpus
from transformer_xl.data.splits import split_corpus
from transformer_xl.data_utils import Corpus
from transformer_xl.vocabulary import Vocabulary

NO_RECORDS = {"eval_batch_size": 0, "train_batch_size": 0, "valid_batch_size": 0}
HELD_OUT = ("valid", "test")


# Writing corpora.


def write_files(folder, files):
    """Writes each of `files`, which maps a path within `folder` to text or bytes."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def write_splits(folder, train, valid=None, test=None):
    """Writes train.txt, valid.txt and test.txt. One that is not given gets the text of train."""
    texts = {"train": train, "valid": valid, "test": test}
    files = {f"{split}.txt": train if text is None else text for split, text in texts.items()}
    return write_files(folder, files)


def unpack_release(release, folder):
    with tarfile.open(shared(f"releases/{release}.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


def copy_reference(tmp_path):
    """Returns a writable copy of the corpus and the records that NVIDIA's release wrote."""
    folder = Path(shutil.copytree(shared("reference/corpus"), tmp_path / "corpus"))
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o755)
    return folder


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def everything_in(folder):
    """Returns `snapshot`, and the folders too."""
    return snapshot(folder), sorted(folder.rglob("*"))


# Reading and splitting, without tokenizing.


def read(path, **flags):
    """Returns the `CorpusText` of a file or a folder."""
    config = CorpusConfig(**flags)
    return read_corpus(find_corpus_files(path, config), config)


def documents(path, **flags):
    """Returns the text of each document, in the order of the files."""
    corpus = read(path, **flags)
    blocks = [block for split in corpus.documents.values() for block in split]
    return [corpus.decoded.read(block["start"], block["stop"]).decode() for block in blocks]


class Splits:
    """The splits that a new run would get of `files`, which are first written into `folder`."""

    def __init__(self, folder, files, /, **flags):
        self._splits = split_corpus(read(write_files(folder, files), **flags))
        self.overlap = self._splits.overlap

    def text(self, split):
        return "".join(self._splits.text(split))

    def lines(self, *splits):
        texts = map(self.text, splits or self._splits.blocks)
        return [line for text in texts for line in text.splitlines()]

    def documents(self, *splits):
        texts = ("".join(self._splits.text(split, "\0")) for split in splits or self._splits.blocks)
        return [document for text in texts for document in text.split("\0")[:-1]]


# The `prepare` command.


def prepare(path, **flags):
    """Runs `prepare` in this process, and returns its exit status."""
    return main.run(["prepare", *as_flags(data_dir=path, **flags)])


def refusal(path, *arguments, **flags):
    """Returns the message with which `prepare` refuses."""
    flags = as_flags(data_dir=path, **NO_RECORDS | flags)
    return run_here("prepare", *flags, *arguments, status=1).stderr.splitlines()[-1]


class Prepared:
    """Runs `prepare`, and reads the files that it wrote. `log` is what it said."""

    def __init__(self, path, *arguments, **flags):
        flags = as_flags(data_dir=path, **NO_RECORDS | flags)
        self.log = run_here("prepare", *flags, *arguments).stderr
        store = (Path(f"{path}.prepared") if path.is_file() else path) / "txl-prepared"
        self.folder = store / json.loads((store / "default.json").read_bytes())["ids"]
        self.vocabulary = Vocabulary.load(self.folder)
        paths = {split: self.folder / f"{split}-000.ids" for split in SPLITS}
        self.ids = {
            split: np.fromfile(path, "<i4").tolist()
            for split, path in paths.items()
            if path.exists()
        }

    def text(self, split):
        return decode(self.vocabulary, self.ids[split])

    def tokens(self, split):
        return [self.vocabulary.tokens[id] for id in self.ids[split]]

    def lines(self, *splits):
        return [line for split in splits or self.ids for line in self.text(split).splitlines()]

    def document_ids(self):
        """Returns the ids of each document of all splits, without the end-of-document token."""
        found = []
        for ids in map(np.array, self.ids.values()):
            ends = np.flatnonzero(ids == self.vocabulary.document_end_id) + 1
            found += [document[:-1].tolist() for document in np.split(ids, ends)[:-1]]
        return found

    def documents(self):
        return [decode(self.vocabulary, ids) for ids in self.document_ids()]


# Corpora as a run opens them.


def open_corpus(
    path, seed=0, *, model=None, recorded=None, read_only=False, fine_tuning=False, **flags
):
    """Opens a corpus. `model` is the vocabulary of the model that the command starts from."""
    return Corpus.open(
        DataPaths(str(path)),
        CorpusConfig(**flags),
        seed=seed,
        vocabulary=model,
        recorded=recorded,
        read_only=read_only,
        fine_tuning=fine_tuning,
    )


def as_model(corpus):
    """Returns what a model that was trained on `corpus` passes to `open_corpus`."""
    return {"model": corpus.vocabulary(), "recorded": json.loads(json.dumps(corpus.settings()))}


def encode(vocabulary, text):
    return vocabulary.resolve(vocabulary.lookup(text)).tolist()


def decode(vocabulary, ids):
    return "".join(map(vocabulary.decoder().push, map(int, ids)))


def rows_of(records):
    """Returns the matrix of ids that the batches were cut from."""
    batches = list(records.batches())
    return np.hstack([batch.inputs for batch in batches] + [batches[-1].labels[:, -1:]])


def ids_of(corpus, split):
    return np.concatenate([*corpus.prepared.ids(split).blocks()]).tolist()


def tokens_of(corpus, split):
    tokens = corpus.vocabulary().tokens
    return [tokens[id] for id in ids_of(corpus, split)]


def text_of(corpus, split):
    return decode(corpus.vocabulary(), ids_of(corpus, split))


def all_ids(corpus):
    return [ids_of(corpus, split) for split in SPLITS]
