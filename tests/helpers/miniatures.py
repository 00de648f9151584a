"""Each standard data set in miniature: its files and conventions, with a few thousand tokens."""

import random
from pathlib import Path

from transformer_xl.config.corpus_options import LM1B_SHARDS, LM1B_VOCABULARY

STANDARD_DATASETS = ("wt103", "wt2", "ptb", "enwik8", "text8", "lm1b")
LM1B_SHARD_COUNT = 3

_PHRASES = (
    ("The cat", "A dog", "The old sailor", "Her friend", "The river"),
    ("sees", "follows", "remembers", "paints", "avoids"),
    ("the harbour", "a well @-@ known bridge", "the <unk>", "some trees", "the caf\u00e9"),
    (".", "again .", ", and waits ."),
)


def sentences(count, seed=0):
    """Returns tokenized lines from a small grammar, which a model learns in a few steps."""
    rng = random.Random(seed)
    return [" ".join(rng.choice(choices) for choices in _PHRASES) for _ in range(count)]


def prose(count, seed=0):
    """Returns lines of about 55 characters, no two of which are alike."""
    rng = random.Random(seed)
    words = [a + b + c for a in "bdklmnprst" for b in "aeiou" for c in ("", "n", "ra", "st")]
    return [" ".join(rng.choices(words, k=rng.randint(10, 18))) + "." for _ in range(count)]


def long_prose(count, seed=0):
    """Returns lines of about 110 characters, each of which is several runs of the overlap's."""
    halves = prose(2 * count, seed)
    return [f"{first} {second}" for first, second in zip(halves[::2], halves[1::2], strict=True)]


def joined(lines):
    return "".join(f"{line}\n" for line in lines)


def write_miniature(dataset, folder):
    """Writes the files that `getdata.sh DATASET` would leave in `folder`, and returns `folder`."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if dataset == "lm1b":
        _write_lm1b(folder)
        return folder
    for seed, (split, count) in enumerate({"train": 400, "valid": 60, "test": 60}.items()):
        text = "".join(f" {line} \n" for line in sentences(count, seed))
        if dataset == "enwik8":
            text = " ".join("\n" if byte == 10 else str(byte) for byte in text.encode())
        elif dataset == "text8":
            words = [word for word in text.lower().split() if word.isascii() and word.isalpha()]
            text = " ".join("_".join(words))
        (folder / f"{split}.txt").write_text(text, encoding="utf-8")
    return folder


def _write_lm1b(folder):
    def write(path, lines):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    for shard in range(1, LM1B_SHARD_COUNT + 1):
        write(folder / LM1B_SHARDS.replace("*", f"{shard:05}-of-00100"), sentences(130, shard))
    write(folder / "valid.txt", sentences(60))
    words = {word for choices in _PHRASES for phrase in choices for word in phrase.split()}
    listed = ["<S>", "</S>", "<UNK>", *sorted(words - {"<unk>"})]
    write(folder / LM1B_VOCABULARY, [f"{word} {1000 - id}" for id, word in enumerate(listed)])
