"""Trains and evaluates the models whose results docs/recipes.md gives. Run nothing else meanwhile.

--preset=auto works against the clock, so its results depend on the machine. Every score is on text
that was cut off before training, in bits per byte of UTF-8.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from measure import GB, MAIN, ROOT, Run, export, link_splits, print_table, run, train

Rows = Iterator[list[str]]
SHARED = ROOT.parent / "shared" / "corpora"
SMALL, MOST_HELD_OUT = 50_000, 200_000  # Bytes.


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    add("--revision", default="db31764", help="the git revision to compare with")
    add("--wikitext", type=Path, default=SHARED / "wikitext-2", help="WikiText-2's folder")
    add("--preset", default="wt2_tuned", help="for the job wikitext")
    add("--shakespeare", type=Path, default=SHARED / "other" / "shakespeare.txt")
    add("--texts", type=Path, nargs="+", help="UTF-8, unless named *.latin1.*")
    add("--minutes", type=float, default=1, help="for each side, at equal time")
    add("--work", type=Path, help="keeps the models here")
    return parser.parse_args()


def cut(source: Path, work: Path, size: int | None = None) -> tuple[Path, Path]:
    """A text, or its first `size` bytes; and a piece from its middle, or from right after those."""
    encoding = "latin-1" if ".latin1" in source.suffixes else "utf-8"
    whole = source.read_bytes().decode(encoding).encode()
    start = size or len(whole) // 2
    end = start + (size or min(len(whole) // 20, MOST_HELD_OUT))
    folder = work / f"{source.name}-{size or 'whole'}"
    folder.mkdir(exist_ok=True)
    parts = {
        "text.txt": whole[:start] + (b"" if size else whole[end:]),
        "new.txt": whole[start:end],
    }
    for name, part in parts.items():  # A cut may fall within a character.
        (folder / name).write_bytes(part.decode(errors="ignore").encode())
    return folder / "text.txt", folder / "new.txt"


class Auto:
    """A run of `auto` in float32, by the code in `checkout`."""

    def __init__(self, checkout: Path, text: Path, minutes: float) -> None:
        self.main = [sys.executable, checkout / "tf" / "main.py"]
        # Each side has a copy, so that neither finds the text prepared.
        own = Path(tempfile.mkdtemp(dir=text.parent), text.name)
        own.write_bytes(text.read_bytes())
        self.model = own.with_name("model")
        flags = [f"--data_dir={own}", "--preset=auto", f"--minutes={minutes}", "--noamp"]
        self.training = self.command("train", *flags)

    def command(self, name: str, *flags: str) -> Run:
        done = run(
            [*self.main, name, f"--model_dir={self.model}", *flags], self.model.with_name(name)
        )
        self.model.with_name(f"{name}.log").write_text(done.output, "utf-8")
        return done

    def cost(self) -> list[str]:
        return [f"{self.training.seconds / 60:.1f}", f"{self.training.peak_bytes / GB:.2f}"]

    def bits(self, text: Path, *flags: str) -> str:
        done = self.command("eval", f"--input={text}", "--eval_batch_size=1", *flags)
        return f"{done.summary['eval_bits_per_byte']:.3f}"


def _beside(flags: argparse.Namespace, texts: list[Path], size: int | None, times: int) -> Rows:
    yield ["Text", "Minutes", "Peak GB", "Bits", f"{flags.revision}: minutes", "Peak GB", "Bits"]
    other, minutes = export(flags.revision, flags.work), flags.minutes if times == 1 else 3
    for source in flags.texts or texts:
        text, new = cut(source, flags.work, size)
        sides = Auto(ROOT, text, minutes), Auto(other, text, times * minutes)
        row = [source.name, *(cell for side in sides for cell in (*side.cost(), side.bits(new)))]
        print(*row, file=sys.stderr, flush=True)
        yield row


def sooner(flags: argparse.Namespace) -> Rows:
    texts = [*flags.wikitext.glob("*train*"), *SHARED.glob("other/don-quijote*")]
    return _beside(flags, texts, None, 3)


def whole_texts(flags: argparse.Namespace) -> Rows:
    return _beside(flags, sorted(SHARED.glob("other/*")), None, 1)


def small_texts(flags: argparse.Namespace) -> Rows:
    return _beside(flags, sorted(SHARED.glob("other/*")), SMALL, 1)


def shakespeare(flags: argparse.Namespace) -> Rows:
    yield ["Minutes", "Peak GB", "Bits on the last tenth", "--cache"]
    text, first, last = (
        flags.shakespeare.read_bytes(),
        flags.work / "nine.txt",
        flags.work / "last.txt",
    )
    first.write_bytes(text[: len(text) * 9 // 10])
    last.write_bytes(text[len(text) * 9 // 10 :])
    model = Auto(ROOT, first, 10)
    yield [*model.cost(), model.bits(last), model.bits(last, "--cache")]


def wikitext(flags: argparse.Namespace) -> Rows:
    yield ["Preset", "Minutes", "Test perplexity", "--cache", "--cache --dynamic_eval"]
    corpus, model = (
        link_splits(flags.wikitext, flags.work / "wikitext-2"),
        flags.work / flags.preset,
    )
    done = train(corpus, model, f"--preset={flags.preset}")
    command = [*MAIN, "eval", f"--model_dir={model}", "--eval_batch_size=1", "--eval_split=test"]
    ways = ((), ("--cache",), ("--cache", "--dynamic_eval"))
    found = (run([*command, *way], model.with_suffix(".eval")).summary["eval_ppl"] for way in ways)
    yield [flags.preset, f"{done.seconds / 60:.1f}", *(f"{each:.1f}" for each in found)]


JOBS: dict[str, Callable[[argparse.Namespace], Rows]] = {
    job.__name__: job for job in (sooner, whole_texts, small_texts, shakespeare, wikitext)
}


def main() -> None:
    flags = parse_flags()
    with tempfile.TemporaryDirectory() as temporary:
        flags.work = (flags.work or Path(temporary)).resolve()
        flags.work.mkdir(parents=True, exist_ok=True)
        for name in flags.jobs:
            header, *rows = JOBS[name](flags)
            print_table(name, header, rows)


if __name__ == "__main__":
    main()
