"""The jobs that speed.py times, and the corpora and models that they need.

`Product` runs a job with this project's commands, and `HuggingFaceSide` runs it with Hugging Face's
implementation. `JOBS`, at the end, lists them all. The commands here must also work at earlier
revisions, so they use only flags that have been released.
"""

import collections
import dataclasses
import functools
import itertools
import re
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

from measure import GB, ROOT, Caps, FinishedCommand, link_splits, made_once, run

# One run of a job. "speed" is in tokens per second, and "peak" is the peak memory in GB.
# speed_tables.py lists the other keys.
Figures = dict[str, float]


def _as_flags(**flags: object) -> list[str]:
    return [f"--{name}={value}" for name, value in flags.items()]


# The three models: NVIDIA's base model, wt2_small, and a tiny demo model of Python's manual.
BASE_FLAGS = _as_flags(preset="wt103_base", train_batch_size=16, batch_chunk=4)
SMALL_FLAGS = _as_flags(preset="wt2_small", dataset="wt2")
DEMO_FLAGS = [
    *_as_flags(n_layer=2, d_model=128, d_embed=128, n_head=4, d_head=32, d_inner=512),
    *_as_flags(tgt_len=64, mem_len=64, train_batch_size=32),
    *_as_flags(optimizer="adam", learning_rate=0.003, warmup_steps=50, train_steps=100),
]
_DEMO_VOCAB_SIZE = 2000
_NARROW_VOCAB_SIZE = 1408
_STEP_LOG_LINE = "INFO:tensorflow:step "


class NarrowModel(NamedTuple):
    """A size that auto picks on a CPU, but without n-gram embeddings or a match model."""

    n_layer: int
    d_model: int

    def flags(self) -> list[str]:
        """Returns the flags that train it. Without --train_steps, the run would get auto."""
        width = self.d_model
        return [
            *_as_flags(n_layer=self.n_layer, d_model=width, d_embed=width, n_head=width // 32),
            *_as_flags(d_head=32, d_inner=4 * width, tgt_len=64, mem_len=64, dropout=0),
            *_as_flags(train_batch_size=16, optimizer="adam", learning_rate=0.003),
            "--untie_r",
            "--train_steps=40000",
        ]

    def training_flops_per_token(self) -> int:
        """Counts only the matrix products.

        Each product of the forward pass takes two more in the backward pass. The memory gets no
        gradient, so projecting it to keys and values takes only one more.
        """
        width = self.d_model
        keys = 128  # tgt_len + mem_len
        dense_layers = 3 * 12 * width**2
        memory_projections = 2 * 2 * width**2
        attention = 3 * 3 * width * keys  # Content scores, position scores, and the weighted sum.
        softmax = 3 * width * _NARROW_VOCAB_SIZE
        multiply_adds = self.n_layer * (dense_layers + memory_projections + attention) + softmax
        return 2 * multiply_adds


class TrainingTimes(NamedTuple):
    step_seconds: float
    seconds_to_first_step: float  # From the start of the command to the end of its first step.
    peak_gb: float


@dataclasses.dataclass(frozen=True)
class Product:
    """This project at one revision. It reads only the records and models that it made itself."""

    code: Path  # The checkout to run.
    work: Path  # The folder for its records and models.
    large_text: Path  # WikiText-103
    small_text: Path  # WikiText-2
    flags: tuple[str, ...] = ()  # Added to the training, evaluation, scoring and generation.
    length_factor: int = 1  # A GPU needs more steps for a steady figure.
    trained_small: Path | None = None  # A fully trained wt2_small, for the perplexity.

    def command(self, *arguments: object) -> list[object]:
        return [sys.executable, self.code / "tf" / "main.py", *arguments]

    @property
    def _report(self) -> Path:
        return self.work / "report.json"

    # Corpora and models.

    def corpus(self, model_name: str) -> Path:
        """Returns the corpus of the model "base", "small" or "demo"."""
        if model_name == "demo":
            return self._python_manual(_DEMO_VOCAB_SIZE)
        text = self.large_text if model_name == "base" else self.small_text
        folder = self.work / ("wikitext-103" if model_name == "base" else "wikitext-2")
        return made_once(folder, lambda: link_splits(text, folder))

    def model(self, name: str) -> Path:
        """Returns the model "base", "small" or "demo". The first call trains it briefly."""
        folder = self.work / name
        flags = {
            "base": [*BASE_FLAGS, "--train_steps=1"],
            "small": [*SMALL_FLAGS, "--train_steps=200"],
            "demo": DEMO_FLAGS,
        }[name]

        def train() -> None:
            # This is NVIDIA's command line. `train` would end with a validation of several minutes.
            paths = _as_flags(model_dir=folder, data_dir=self.corpus(name))
            run(self.command(*paths, *flags), self._report)

        return made_once(folder, train)

    def _python_manual(self, vocab_size: int) -> Path:
        """Returns the manual that comes with Python, as a text that is prepared in subwords."""
        text = self.work / f"python-manual-{vocab_size}.txt"
        if not text.exists():
            text.parent.mkdir(parents=True, exist_ok=True)
            text.write_text(python_manual(), "utf-8")
            flags = _as_flags(data_dir=text, tokenizer="bpe", max_vocab=vocab_size)
            run(self.command("prepare", *flags))
        return text

    # Training.

    def train_base(self) -> Figures:
        times = self._time_training(self.corpus("base"), BASE_FLAGS, log_interval=1, log_lines=3)
        return {
            "speed": 16 * 192 / times.step_seconds,
            "first_step": times.seconds_to_first_step,
            "peak": times.peak_gb,
        }

    def train_as_published(self) -> Figures:
        """Trains the base model with the batch of NVIDIA's published figure for one GPU."""
        flags = [*BASE_FLAGS, "--train_batch_size=32", "--batch_chunk=1"]
        times = self._time_training(self.corpus("base"), flags, log_interval=1, log_lines=3)
        return {"speed": 32 * 192 / times.step_seconds}

    def train_small(self) -> Figures:
        times = self._time_training(self.corpus("small"), SMALL_FLAGS, log_interval=8, log_lines=5)
        return {"speed": 32 * 64 / times.step_seconds, "peak": times.peak_gb}

    def train_narrow(self, model: NarrowModel) -> Figures:
        corpus = self._python_manual(_NARROW_VOCAB_SIZE)
        log_interval = 8000 // (model.n_layer * model.d_model)  # A larger model gets fewer steps.
        times = self._time_training(corpus, model.flags(), log_interval, log_lines=5)
        return {"speed": 16 * 64 / times.step_seconds, "peak": times.peak_gb}

    def _time_training(
        self, corpus: Path, flags: Sequence[str], log_interval: int, log_lines: int
    ) -> TrainingTimes:
        """Times a run by the arrival of its log lines, and kills it before it saves anything."""
        folder = self.work / "training"
        shutil.rmtree(folder, ignore_errors=True)
        steps_per_line = log_interval * self.length_factor
        paths = _as_flags(data_dir=corpus, model_dir=folder)
        logging = f"--log_interval={steps_per_line}"
        command = self.command("train", *paths, *flags, logging, *self.flags)
        last_line = f"{_STEP_LOG_LINE}{steps_per_line * log_lines} |"
        done = run(command, self._report, until=last_line)

        arrivals = done.times_of(_STEP_LOG_LINE)
        gaps = [later - earlier for earlier, later in itertools.pairwise(arrivals)]
        step_seconds = statistics.median(gaps) / steps_per_line
        seconds_to_first_step = arrivals[0] - (steps_per_line - 1) * step_seconds
        return TrainingTimes(step_seconds, seconds_to_first_step, done.peak_bytes / GB)

    # Evaluating, generating and scoring.

    def evaluate(self, batch_size: int) -> Figures:
        """Evaluates the base model. The figures include the report's latencies."""
        warm_up_batches = 2  # The report leaves these out of its speed.
        batches = warm_up_batches + self.length_factor * max(6, 64 // batch_size)
        done = self._run_eval(self.model("base"), self.corpus("base"), batch_size, batches)
        figures = {"speed": done.summary["eval_avg_throughput"], "peak": done.peak_bytes / GB}
        latencies = {name: value for name, value in done.summary.items() if "latency" in name}
        return figures | latencies

    def perplexity(self) -> Figures:
        model = self.trained_small or self.model("small")
        done = self._run_eval(model, self.corpus("small"), batch_size=16, batches=50)
        return {"perplexity": done.summary["eval_ppl"]}

    def _run_eval(
        self, model: Path, corpus: Path, batch_size: int, batches: int
    ) -> FinishedCommand:
        paths = _as_flags(data_dir=corpus, model_dir=model)
        extent = _as_flags(eval_split="test", eval_batch_size=batch_size, max_eval_batch=batches)
        return run(self.command("eval", *paths, *extent, *self.flags), self._report)

    def decode(self, model_name: str, tokens: int) -> Figures:
        flags = _as_flags(model_dir=self.model(model_name), prompt="The", max_tokens=tokens)
        if model_name == "demo":
            flags.append("--top_p=0.9")
        done = run(self.command("generate", *flags, "--seed=1", *self.flags))
        logged_speeds = re.findall(r"Generated \d+ tokens, ([\d.]+) tok/s", done.output)
        return {"speed": float(logged_speeds[-1]), "peak": done.peak_bytes / GB}

    def score(self) -> Figures:
        done = self._run_score(line_count=10_000)
        return {"seconds": done.times_of("{")[-1], "peak": done.peak_bytes / GB}

    def first_answer(self) -> Figures:
        return {"seconds": self._run_score(line_count=1).times_of("{")[0]}

    def _run_score(self, line_count: int) -> FinishedCommand:
        """Scores short sentences of WikiText-2. Each answer is a line of JSON."""
        sentences = itertools.cycle(_short_sentences(self.corpus("small") / "train.txt"))
        lines = self.work / "lines.txt"
        lines.write_text("".join(itertools.islice(sentences, line_count)), "utf-8")
        flags = _as_flags(model_dir=self.model("small"), input=lines)
        done = run(self.command("score", *flags, *self.flags))
        answer_count = len(done.times_of("{"))
        if answer_count != line_count:
            sys.exit(f"score answered {answer_count} of {line_count} lines.")
        return done

    # Preparing.

    def prepare(self) -> Figures:
        """Times NVIDIA's `train_data` on WikiText-103, beside a loop that only counts its words."""
        folder = self.work / "fresh"
        shutil.rmtree(folder, ignore_errors=True)
        corpus = link_splits(self.large_text, folder / "wikitext-103")
        counting_seconds = _seconds_to_count_words(corpus / "train.txt")
        script = ["env", f"PYTHON={sys.executable}", "bash", self.code / "run_wt103_base.sh"]
        done = run([*script, "train_data", f"--data_dir={corpus}"])
        shutil.rmtree(folder)
        return {
            "seconds": done.seconds,
            "ratio_to_counting": done.seconds / counting_seconds,
            "peak": done.peak_bytes / GB,
        }


def python_manual() -> str:
    """Returns the text of Python's `help()`, which every machine has. No topic is repeated."""
    return "".join(dict.fromkeys(topics.values()))


def _short_sentences(wikitext: Path) -> Iterator[str]:
    """Yields each sentence of 5 to 20 words as a line."""
    with wikitext.open(encoding="utf-8") as paragraphs:
        for paragraph in paragraphs:
            for sentence in paragraph.split(" . "):
                words = sentence.split()
                if 5 <= len(words) <= 20:
                    yield " ".join(words) + " .\n"


def _seconds_to_count_words(text: Path) -> float:
    start = time.time()
    counts = collections.Counter[str]()
    with text.open(encoding="utf-8") as lines:
        for line in lines:
            counts.update(line.split())
    return time.time() - start


@dataclasses.dataclass(frozen=True)
class HuggingFaceSide:
    """Hugging Face's implementation, which hugging_face_speed.py runs in its own environment."""

    python: Path
    ours: Product  # Its base model reads the same text as ours, with our vocabulary.
    caps: Caps
    flags: tuple[str, ...] = ()

    def measure(self, task: str, batch_size: int, narrow: NarrowModel | None = None) -> Figures:
        """Times "train", "eval" or "decode", with a `narrow` model or else the base model."""
        model_flags: list[object]
        if narrow:
            model_flags = ["--narrow", narrow.n_layer, narrow.d_model]
        else:
            text = self.ours.corpus("base") / ("train.txt" if task == "train" else "test.txt")
            model_flags = ["--words", text, self.ours.model("base") / "vocabulary.txt"]
        compiler_settings = [
            "TORCHINDUCTOR_COMPILE_THREADS=1",
            f"TORCHINDUCTOR_CACHE_DIR={self.ours.work}/peer",
        ]
        script = [
            "env",
            *compiler_settings,
            self.python,
            ROOT / "benchmarks" / "hugging_face_speed.py",
        ]
        done = run([*script, task, batch_size, *model_flags, *self.flags], caps=self.caps)
        return {"speed": done.last_json["tokens_per_second"], "peak": done.peak_bytes / GB}


# The jobs.


class TokenCost(NamedTuple):
    """The work that one token cannot avoid. It sets the limit of a job's speed on a machine."""

    amount: float  # FLOPs, or bytes that are read.
    machine_speed: str  # Its key in the output of machine.py: "flops" or "bytes_per_second".


@dataclasses.dataclass(frozen=True)
class SpeedJob:
    """One command to time, and what it can be compared with."""

    title: str
    measure: Callable[[Product], Figures]
    model: str = ""  # The model to train before any timing. That also writes its records.
    measure_hugging_face: Callable[[HuggingFaceSide], Figures] | None = None
    also_in_bfloat16: bool = False
    token_cost: TokenCost | None = None


def _narrow_training_job(model: NarrowModel) -> SpeedJob:
    return SpeedJob(
        f"Training {model.n_layer} layers of width {model.d_model}",
        functools.partial(Product.train_narrow, model=model),
        measure_hugging_face=functools.partial(
            HuggingFaceSide.measure, task="train", batch_size=16, narrow=model
        ),
        also_in_bfloat16=True,
        token_cost=TokenCost(model.training_flops_per_token(), "flops"),
    )


def _evaluation_job(batch_size: int) -> SpeedJob:
    measure_hugging_face = functools.partial(
        HuggingFaceSide.measure, task="eval", batch_size=batch_size
    )
    return SpeedJob(
        f"Evaluation, batch {batch_size}",
        functools.partial(Product.evaluate, batch_size=batch_size),
        model="base",
        measure_hugging_face=measure_hugging_face if batch_size in (1, 16) else None,
        also_in_bfloat16=batch_size in (1, 16),
        token_cost=TokenCost(161e6, "flops"),
    )


DEFAULT_JOBS = {
    "train_2x96": _narrow_training_job(NarrowModel(n_layer=2, d_model=96)),
    "train_4x192": _narrow_training_job(NarrowModel(n_layer=4, d_model=192)),
    "train": SpeedJob(
        "Training the base model",
        Product.train_base,
        model="base",
        # This is the size of a micro-batch. A step has four, on both sides.
        measure_hugging_face=functools.partial(HuggingFaceSide.measure, task="train", batch_size=4),
        also_in_bfloat16=True,
        token_cost=TokenCost(472e6, "flops"),
    ),
    "eval_16": _evaluation_job(16),
    "eval_1": _evaluation_job(1),
    "decode": SpeedJob(
        "Decoding with the base model",
        functools.partial(Product.decode, model_name="base", tokens=200),
        model="base",
        measure_hugging_face=functools.partial(
            HuggingFaceSide.measure, task="decode", batch_size=1
        ),
        also_in_bfloat16=True,
        token_cost=TokenCost(305e6, "bytes_per_second"),  # The weights and the KV cache.
    ),
    "train_small": SpeedJob(
        "Training wt2_small", Product.train_small, model="small", also_in_bfloat16=True
    ),
    "decode_small": SpeedJob(
        "Decoding with 2 layers of 128",
        functools.partial(Product.decode, model_name="demo", tokens=1500),
        model="demo",
    ),
    "score": SpeedJob("score of 10,000 lines with wt2_small", Product.score, model="small"),
    "first_answer": SpeedJob(
        "score of one line with wt2_small", Product.first_answer, model="small"
    ),
    "perplexity": SpeedJob(
        "wt2_small on test text", Product.perplexity, model="small", also_in_bfloat16=True
    ),
}
JOBS = {
    **DEFAULT_JOBS,
    "prepare": SpeedJob("train_data", Product.prepare),
    **{f"eval_{batch_size}": _evaluation_job(batch_size) for batch_size in (2, 4, 8, 32)},
}
