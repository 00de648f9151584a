"""What the tests of the data side share: small corpora, and ways to look inside them."""

import functools
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
from support import as_flags, run_here, shared

from transformer_xl import main
from transformer_xl.config.corpus_options import SPLITS, CorpusConfig, DataPaths
from transformer_xl.data_utils import Corpus
from transformer_xl.vocabulary import Vocabulary

NO_RECORDS = {"eval_batch_size": 0, "train_batch_size": 0, "valid_batch_size": 0}


def encode(vocabulary, text):
    return vocabulary.resolve(vocabulary.lookup(text)).tolist()


def decode(vocabulary, ids):
    return "".join(map(vocabulary.decoder().push, map(int, ids)))


class Prepared:
    """Runs `prepare`, and reads the files that it wrote. `log` is what it said."""

    def __init__(self, path, *arguments, **flags):
        flags = as_flags(data_dir=path, **NO_RECORDS | flags)
        self.log = run_here("prepare", *flags, *arguments).stderr
        store = (Path(f"{path}.prepared") if path.is_file() else path) / "txl-prepared"
        self.folder = store / json.loads((store / "default.json").read_text())["ids"]
        self.vocabulary = Vocabulary.load(self.folder)
        files = {split: self.folder / f"{split}-000.ids" for split in SPLITS}
        self.ids = {s: np.fromfile(f, "<i4").tolist() for s, f in files.items() if f.exists()}

    def text(self, split):
        return decode(self.vocabulary, self.ids[split])

    def tokens(self, split):
        return [self.vocabulary.tokens[id] for id in self.ids[split]]

    def lines(self, *splits):
        return [line for split in splits or self.ids for line in self.text(split).splitlines()]

    def documents(self, *splits):
        """The texts that end in a mark."""
        found = []
        for ids in map(np.array, map(self.ids.get, splits or self.ids)):
            ends = np.flatnonzero(ids == self.vocabulary.document_end_id) + 1
            found += map(functools.partial(decode, self.vocabulary), np.split(ids, ends)[:-1])
        return found


def refusal(path, *arguments, **flags):
    """The message with which `prepare` refuses."""
    flags = as_flags(data_dir=path, **NO_RECORDS | flags)
    return run_here("prepare", *flags, *arguments, status=1).stderr.splitlines()[-1]


def unpack_release(release, folder):
    with tarfile.open(shared(f"releases/{release}.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    return folder


def write_splits(folder, train, valid=None, test=None):
    folder.mkdir(parents=True, exist_ok=True)
    texts = {"train": train, "valid": valid, "test": test}
    for split, text in texts.items():
        (folder / f"{split}.txt").write_bytes((train if text is None else text).encode())
    return folder


def open_corpus(path, seed=0, *, model=None, recorded=None, read_only=False, **flags):
    """As a run opens it; `model` is the vocabulary of the model that it starts from."""
    options = {"seed": seed, "vocabulary": model, "recorded": recorded, "read_only": read_only}
    options["fine_tuning"] = flags.pop("fine_tuning", False)
    return Corpus.open(DataPaths(str(path)), CorpusConfig(**flags), **options)


def as_model(corpus):
    """What a model of this corpus passes to `open_corpus`."""
    return {"model": corpus.vocabulary(), "recorded": json.loads(json.dumps(corpus.settings()))}


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def prepare(path, **flags):
    """Runs the `prepare` command in this process, and returns its exit status."""
    return main.run(["prepare", *as_flags(data_dir=path, **flags)])


def rows_of(records):
    """The matrix of ids that the records were cut from."""
    batches = list(records.batches())
    return np.hstack([batch.inputs for batch in batches] + [batches[-1].labels[:, -1:]])


def ids_of(corpus, split):
    return np.concatenate([*corpus.prepared.ids(split).blocks()]).tolist()


def tokens_of(corpus, split):
    return list(map(corpus.vocabulary().tokens.__getitem__, ids_of(corpus, split)))


def text_of(corpus, split):
    return decode(corpus.vocabulary(), ids_of(corpus, split))


def all_ids(corpus):
    return [ids_of(corpus, split) for split in ("train", "valid", "test")]


def copy_reference(tmp_path):
    """A writable copy of the corpus and records that the original wrote."""
    folder = Path(shutil.copytree(shared("reference/corpus"), tmp_path / "corpus"))
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o755)
    return folder


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def everything_in(folder):
    """`snapshot`, and the folders too."""
    return snapshot(folder), sorted(folder.rglob("*"))
