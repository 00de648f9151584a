"""Trains and evaluates the models whose results docs/recipes.md gives. Run nothing else meanwhile.

--preset=auto works against the clock, so its results depend on the machine.
"""

import argparse
import lzma
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from measure import MAIN, ROOT, Run, link_splits, print_table, run, train

Rows = Iterator[list[str]]
SHARED = ROOT.parent / "shared" / "corpora"
SMALL = 50_000  # Bytes.
# What a person might choose. Each run still gets its length and its schedule from the clock.
BY_HAND = {
    "2×128, characters": "--tokenizer=char --n_layer=2 --d_model=128 --dropout=0.1",
    "3×128, 1,024 subwords": "--max_vocab=1024 --n_layer=3 --d_model=128 --dropout=0.1",
    "4×192, 4,096 subwords": "--max_vocab=4096 --n_layer=4 --d_model=192 --dropout=0.1",
}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    add("--wikitext", type=Path, default=SHARED / "wikitext-2", help="WikiText-2's folder")
    add("--preset", default="wt2_tuned", help="for WikiText-2")
    add("--shakespeare", type=Path, default=SHARED / "other" / "shakespeare.txt")
    texts = sorted(SHARED.glob("other/*"))
    add("--texts", type=Path, nargs="+", default=texts, help="UTF-8, unless named *.latin1.*")
    add("--by_hand", type=int, default=len(BY_HAND), help="how many other settings to try")
    add("--work", type=Path, help="keeps the models here")
    return parser.parse_args()


def evaluate(model: Path, *flags: str) -> Run:
    command = [*MAIN, "eval", f"--model_dir={model}", "--eval_batch_size=1", *flags]
    return run(command, model.with_suffix(".eval"))


def bits_per_byte(evaluation: Run) -> float:
    return evaluation.summary["eval_bits_per_byte"]


def auto(text: Path, model: Path, minutes: int, *flags: str) -> str:
    """Returns the minutes that it took."""
    done = train(text, model, "--preset=auto", f"--minutes={minutes}", "--restart", *flags)
    return f"{done.seconds / 60:.1f}"


def wikitext(flags: argparse.Namespace, work: Path) -> Rows:
    yield ["Preset", "Minutes", "Test perplexity", "--cache", "--cache --dynamic_eval"]
    corpus, model = link_splits(flags.wikitext, work / "wikitext-2"), work / flags.preset
    done = train(corpus, model, f"--preset={flags.preset}")
    ways = ((), ("--cache",), ("--cache", "--dynamic_eval"))
    found = (evaluate(model, "--eval_split=test", *way).summary["eval_ppl"] for way in ways)
    yield [flags.preset, f"{done.seconds / 60:.1f}", *(f"{each:.1f}" for each in found)]


def shakespeare(flags: argparse.Namespace, work: Path) -> Rows:
    yield ["Minutes", "Bits per byte on the last tenth", "--cache"]
    text, model = flags.shakespeare.read_bytes(), work / "shakespeare"
    cut, first, last = len(text) * 9 // 10, work / "nine-tenths.txt", work / "last-tenth.txt"
    first.write_bytes(text[:cut])
    last.write_bytes(text[cut:])
    minutes = auto(first, model, 10)
    found = (bits_per_byte(evaluate(model, f"--input={last}", *way)) for way in ([], ["--cache"]))
    yield [minutes, *(f"{each:.3f}" for each in found)]


def whole_texts(flags: argparse.Namespace, work: Path) -> Rows:
    return _texts(flags, work / "whole", None)


def small_texts(flags: argparse.Namespace, work: Path) -> Rows:
    return _texts(flags, work / "small", SMALL)


def _texts(flags: argparse.Namespace, work: Path, size: int | None) -> Rows:
    """Bits per byte of UTF-8, on the test split."""
    by_hand = list(BY_HAND.items())[: flags.by_hand]
    yield ["Text", "Minutes", "auto", "--cache", "xz -9", *(name for name, _ in by_hand)]
    for source in flags.texts:
        encoding = "latin-1" if ".latin1" in source.suffixes else "utf-8"
        folder = work / source.name
        folder.mkdir(parents=True, exist_ok=True)
        text, model = folder / "text.txt", folder / "auto"
        # A cut may fall within a character.
        text.write_bytes(source.read_bytes()[:size].decode(encoding, "ignore").encode())
        minutes = auto(text, model, 5)
        plain, cached = (evaluate(model, "--eval_split=test", *way) for way in ([], ["--cache"]))
        found = [bits_per_byte(plain), bits_per_byte(cached), _xz(text, plain, encoding)]
        for number, (_, setting) in enumerate(by_hand):
            auto(text, model := folder / f"by-hand-{number}", 5, *setting.split())
            found.append(bits_per_byte(evaluate(model, "--eval_split=test")))
        yield [source.name, minutes, *(f"{each:.3f}" for each in found)]


def _xz(text: Path, evaluation: Run, encoding: str) -> float:
    """What the bytes that were evaluated add to the compressed text, in its own encoding."""
    count = int(evaluation.output.split("Bits per byte:")[1].split()[2])
    whole = text.read_bytes()
    with_test, without = (
        len(lzma.compress(part.decode(errors="ignore").encode(encoding), preset=9))
        for part in (whole, whole[:-count])
    )
    return 8 * (with_test - without) / count


JOBS: dict[str, Callable[[argparse.Namespace, Path], Rows]] = {
    job.__name__: job for job in (wikitext, shakespeare, whole_texts, small_texts)
}


def main() -> None:
    flags = parse_flags()
    with tempfile.TemporaryDirectory() as temporary:
        work = (flags.work or Path(temporary)).resolve()
        work.mkdir(parents=True, exist_ok=True)
        for name in flags.jobs:
            header, *rows = JOBS[name](flags, work)
            print_table(name, header, rows)


if __name__ == "__main__":
    main()
