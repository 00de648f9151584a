"""What speed.py times: its jobs, and the corpora and models that they need."""

import collections
import dataclasses
import functools
import itertools
import re
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from measure import GB, ROOT, Caps, Run, link_splits, made_once, run

Figures = dict[str, float]
"""A job's results. `speed` is in tokens a second, and speed_tables.py names the others."""

BASE = ["--preset=wt103_base", "--train_batch_size=16", "--batch_chunk=4"]
SMALL = ["--preset=wt2_small", "--dataset=wt2"]
DEMO = "--n_layer=2 --d_model=128 --d_embed=128 --n_head=4 --d_head=32 --d_inner=512 --tgt_len=64"
DEMO += " --mem_len=64 --train_batch_size=32 --optimizer=adam --learning_rate=0.003"
DEMO += " --warmup_steps=50 --train_steps=100"
_LOG_LINE = "INFO:tensorflow:step "


@dataclasses.dataclass(frozen=True)
class Product:
    """One revision's code. It reads only corpora and models that it made itself, in `work`."""

    code: Path
    work: Path
    large_text: Path
    small_text: Path
    flags: tuple[str, ...] = ()
    repeats: int = 1  # A GPU needs more steps for a steady figure.
    trained_small: Path | None = None

    def command(self, *arguments: object) -> list[object]:
        return [sys.executable, self.code / "tf" / "main.py", *arguments]

    def corpus(self, size: str) -> Path:
        name, text = {
            "base": ("wikitext-103", self.large_text),
            "small": ("wikitext-2", self.small_text),
        }[size]
        return made_once(self.work / name, lambda: link_splits(text, self.work / name))

    def model(self, size: str) -> Path:
        """A briefly trained model: base, small or demo. Training it also writes its records."""
        folder = self.work / size

        def train() -> None:
            if size == "demo":
                flags = [f"--data_dir={self._demo_corpus()}", *DEMO.split()]
            else:
                steps = {"base": [*BASE, "--train_steps=1"], "small": [*SMALL, "--train_steps=200"]}
                flags = [f"--data_dir={self.corpus(size)}", *steps[size]]
            run(self.command("train", f"--model_dir={folder}", *flags), self.work / "report.json")

        return made_once(folder, train)

    def _demo_corpus(self, subwords: int = 2000) -> Path:
        text = self.work / f"python-manual-{subwords}.txt"
        if not text.exists():
            text.parent.mkdir(parents=True, exist_ok=True)
            text.write_text("".join(dict.fromkeys(topics.values())), "utf-8")
            tokens = ["--tokenizer=bpe", f"--max_vocab={subwords}"]
            run(self.command("prepare", f"--data_dir={text}", *tokens))
        return text

    def _train(self, corpus: Path, tokens: int, interval: int, lines: int, *flags: str) -> Figures:
        """Timed from outside, between log lines, and cut short before it can save."""
        folder, interval = self.work / "training", interval * self.repeats
        shutil.rmtree(folder, ignore_errors=True)
        paths = [f"--data_dir={corpus}", f"--model_dir={folder}"]
        command = self.command("train", *paths, *flags, f"--log_interval={interval}", *self.flags)
        done = run(command, self.work / "report.json", until=f"{_LOG_LINE}{interval * lines} |")
        times = done.times_of(_LOG_LINE)
        update = statistics.median(b - a for a, b in itertools.pairwise(times)) / interval
        return {
            "speed": tokens / update,
            "first_update": times[0] - (interval - 1) * update,
            "peak": done.peak_bytes / GB,
        }

    def train_base(self) -> Figures:
        return self._train(self.corpus("base"), 16 * 192, 1, 3, *BASE)

    def train_as_published(self) -> Figures:
        layout = ["--train_batch_size=32", "--batch_chunk=1"]
        return {"speed": self._train(self.corpus("base"), 32 * 192, 1, 3, *BASE, *layout)["speed"]}

    def train_small(self) -> Figures:
        figures = self._train(self.corpus("small"), 32 * 64, 8, 5, *SMALL)
        return {name: figures[name] for name in ("speed", "peak")}

    def train_narrow(self, layers: int, width: int) -> Figures:
        """The sizes that `auto` picks on a CPU, without its tables of pairs."""
        flags = f"--n_layer={layers} --d_model={width} --d_embed={width} --n_head={width // 32}"
        flags += f" --d_head=32 --d_inner={4 * width} --tgt_len=64 --mem_len=64 --dropout=0"
        flags += " --train_batch_size=16 --optimizer=adam --learning_rate=0.003 --untie_r"
        interval = 8000 // (layers * width)
        figures = self._train(self._demo_corpus(1408), 16 * 64, interval, 5, *flags.split())
        return {name: figures[name] for name in ("speed", "peak")}

    def _evaluate(self, size: str, model: Path, rows: int, batches: int) -> Run:
        paths = [f"--data_dir={self.corpus(size)}", f"--model_dir={model}", "--eval_split=test"]
        extent = [f"--eval_batch_size={rows}", f"--max_eval_batch={batches}"]
        return run(self.command("eval", *paths, *extent, *self.flags), self.work / "report.json")

    def evaluate(self, rows: int) -> Figures:
        batches = 2 + self.repeats * max(6, 64 // rows)  # The first two do not count.
        done = self._evaluate("base", self.model("base"), rows, batches)
        latencies = {name: value for name, value in done.summary.items() if "latency" in name}
        speed = done.summary["eval_avg_throughput"]
        return {"speed": speed, "peak": done.peak_bytes / GB} | latencies

    def perplexity(self) -> Figures:
        model = self.trained_small or self.model("small")
        return {"perplexity": self._evaluate("small", model, 16, 50).summary["eval_ppl"]}

    def decode(self, size: str, tokens: int) -> Figures:
        flags = [f"--model_dir={self.model(size)}", "--prompt=The", f"--max_tokens={tokens}"]
        flags += ["--top_p=0.9"] if size == "demo" else []
        done = run(self.command("generate", *flags, "--seed=1", *self.flags))
        speed = float(re.findall(r"Generated \d+ tokens, ([\d.]+) tok/s", done.output)[-1])
        return {"speed": speed, "peak": done.peak_bytes / GB}

    def _score(self, count: int) -> Run:
        """The first `count` sentences of WikiText-2 that have 5 to 20 words."""
        with (self.corpus("small") / "train.txt").open(encoding="utf-8") as text:
            sentences = (words.split() for line in text for words in line.split(" . "))
            short = (" ".join(words) + " .\n" for words in sentences if 5 <= len(words) <= 20)
            (self.work / "lines.txt").write_text(
                "".join(itertools.islice(itertools.cycle(short), count)), "utf-8"
            )
        flags = [f"--model_dir={self.model('small')}", f"--input={self.work / 'lines.txt'}"]
        done = run(self.command("score", *flags, *self.flags))
        if (answers := len(done.times_of("{"))) != count:
            sys.exit(f"score answered {answers} of {count} lines.")
        return done

    def score(self) -> Figures:
        done = self._score(10_000)
        return {"seconds": done.times_of("{")[-1], "peak": done.peak_bytes / GB}

    def first_answer(self) -> Figures:
        return {"seconds": self._score(1).times_of("{")[0]}

    def prepare(self) -> Figures:
        shutil.rmtree(self.work / "fresh", ignore_errors=True)
        corpus = link_splits(self.large_text, self.work / "fresh" / "wikitext-103")
        start, counts = time.time(), collections.Counter[str]()
        with (corpus / "train.txt").open(encoding="utf-8") as text:
            for line in text:
                counts.update(line.split())
        counting = time.time() - start
        script = ["env", f"PYTHON={sys.executable}", "bash", self.code / "run_wt103_base.sh"]
        done = run([*script, "train_data", f"--data_dir={corpus}"])
        shutil.rmtree(corpus.parent)
        passes = done.seconds / counting
        return {"seconds": done.seconds, "counting_passes": passes, "peak": done.peak_bytes / GB}


@dataclasses.dataclass(frozen=True)
class Peer:
    """Hugging Face's model. At the base size it reads the text and the vocabulary of ours."""

    python: Path
    ours: Product
    caps: Caps
    flags: tuple[str, ...] = ()

    def measure(self, work: str, rows: int, *size: str) -> Figures:
        if not size:
            text = self.ours.corpus("base") / ("train.txt" if work == "train" else "test.txt")
            size = ("--words", str(text), str(self.ours.model("base") / "vocabulary.txt"))
        compiler = [
            "TORCHINDUCTOR_COMPILE_THREADS=1",
            f"TORCHINDUCTOR_CACHE_DIR={self.ours.work}/peer",
        ]
        script = ["env", *compiler, self.python, ROOT / "benchmarks" / "peer.py"]
        done = run([*script, work, rows, *size, *self.flags], caps=self.caps)
        return {"speed": done.last_json["tokens_per_second"], "peak": done.peak_bytes / GB}


@dataclasses.dataclass(frozen=True)
class Job:
    """One process. `model` is the one that it needs, and `peer` the peer's like work and rows."""

    title: str
    measure: Callable[[Product], Figures]
    model: str = ""
    peer: tuple[Any, ...] | None = None
    in_bfloat16: bool = False
    # What one token cannot avoid: its arithmetic, or the bytes that it reads.
    limit: tuple[str, float] | None = None


def _evaluation(rows: int) -> Job:
    return Job(
        f"Evaluation, batch {rows}",
        functools.partial(Product.evaluate, rows=rows),
        "base",
        peer=("eval", rows) if rows in (1, 16) else None,
        in_bfloat16=rows == 16,
        limit=("flops", 161e6),
    )


def _narrow(layers: int, width: int) -> Job:
    # Three products for each weight, but two where it reads the memory; then attention's.
    products = layers * (40 * width**2 + 9 * width * 128) + 3 * 1408 * width
    return Job(
        f"Training {layers} layers of width {width}",
        functools.partial(Product.train_narrow, layers=layers, width=width),
        peer=("train", 16, "--narrow", str(layers), str(width)),
        in_bfloat16=True,
        limit=("flops", 2 * products),
    )


JOBS = {
    "train_2x96": _narrow(2, 96),
    "train_4x192": _narrow(4, 192),
    "train": Job(
        "Training the base model",
        Product.train_base,
        "base",
        peer=("train", 4),
        in_bfloat16=True,
        limit=("flops", 472e6),
    ),
    "eval_16": _evaluation(16),
    "eval_1": _evaluation(1),
    "decode": Job(
        "Decoding with the base model",
        lambda product: product.decode("base", 200),
        "base",
        peer=("decode", 1),
        in_bfloat16=True,
        limit=("bytes_per_second", 305e6),
    ),
    "train_small": Job("Training wt2_small", Product.train_small, "small", in_bfloat16=True),
    "decode_small": Job(
        "Decoding with 2 layers of 128", lambda product: product.decode("demo", 1500), "demo"
    ),
    "score": Job("score of 10,000 lines with wt2_small", Product.score, "small"),
    "first_answer": Job("score of one line with wt2_small", Product.first_answer, "small"),
    "perplexity": Job("wt2_small on test text", Product.perplexity, "small", in_bfloat16=True),
}
JOBS_ON_REQUEST = {
    "prepare": Job("train_data", Product.prepare),
    **{f"eval_{rows}": _evaluation(rows) for rows in (2, 4, 8, 32)},
}
