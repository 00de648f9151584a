"""The texts of the quality benchmark. Each has a part to train on, and a part that is cut off."""

import random
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from measure import SHARED

CORPORA = SHARED / "corpora"
_HELD_OUT_CHARACTERS = 200_000
_SMALL_CHARACTERS = 50_000
_CODE_CHARACTERS = 4_300_000
_NAMES = 32_000


class Text(NamedTuple):
    """`held_out` is never given to `train`, so no run can validate or be tuned on it."""

    training: str
    held_out: str
    flags: tuple[str, ...] = ()  # How `train` must read it.


def shakespeare() -> Text:
    """Holds out the last tenth, as nanoGPT does."""
    return _without_last_tenth(_read(CORPORA / "other" / "shakespeare.txt"))


def wikitext() -> Text:
    """WikiText-2's train file as it stands, and the start of its valid file."""
    valid = _read(CORPORA / "wikitext-2" / "wiki.valid.tokens")
    return Text(_read(CORPORA / "wikitext-2" / "wiki.train.tokens"), valid[:_HELD_OUT_CHARACTERS])


def code() -> Text:
    """The modules at the top of Python's standard library. Every tenth one is held out."""
    modules = [_read(path) for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    training = "".join(module for index, module in enumerate(modules) if index % 10 != 5)
    return Text(training[:_CODE_CHARACTERS], "".join(modules[5::10])[:_HELD_OUT_CHARACTERS])


def quijote() -> Text:
    return _without_middle(_read(CORPORA / "other" / "don-quijote.latin1.txt", "latin-1"))


def chinese() -> Text:
    return _without_middle(_read(CORPORA / "other" / "sanguo-yanyi.utf8.txt"))


def small() -> Text:
    """50 KB of Don Quijote, and the 50 KB after them."""
    novel = quijote().training[100_000:]  # The front matter is not like the rest.
    return Text(novel[:_SMALL_CHARACTERS], novel[_SMALL_CHARACTERS : 2 * _SMALL_CHARACTERS])


def names() -> Text:
    """A shuffled list of WikiText-103's commonest capitalized words, each a document of its own."""
    lines = _read(CORPORA / "wikitext-103" / "train-word-counts.txt").splitlines()
    words = [line.split()[0] for line in lines]
    chosen = [word for word in words if word.istitle() and word.isalpha()][:_NAMES]
    random.Random(1).shuffle(chosen)
    text = _without_last_tenth("\n".join(chosen) + "\n")
    return text._replace(flags=("--documents=lines",))


TEXTS: dict[str, Callable[[], Text]] = {
    text.__name__: text for text in (shakespeare, wikitext, code, quijote, chinese, small, names)
}


def _read(path: Path, encoding: str = "utf-8") -> str:
    return path.read_text(encoding)


def _without_last_tenth(text: str) -> Text:
    end = text.index("\n", len(text) * 9 // 10) + 1
    return Text(text[:end], text[end:])


def _without_middle(text: str) -> Text:
    """Holds out a twentieth from the middle, because a book's end is often a licence."""
    start = len(text) // 2
    end = start + len(text) // 20
    return Text(text[:start] + text[end:], text[start:end])
