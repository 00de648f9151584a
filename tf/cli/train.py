"""The last words of the `train` command: the verdict, a sample, and what to try next.

main.py has the training itself. This part also needs inference/, which lies above training/.
"""

import concurrent.futures
import os
import shlex
import subprocess
from pathlib import Path

from ..checkpoints.description import ValidationScore
from ..config.inference_options import GenerateConfig
from ..config.presets import DEFAULT_MINUTES
from ..data.corpus_log import overlap_sentence
from ..data_utils import Corpus
from ..inference import generation
from ..inference.loading import load_text_model
from ..nn.execution import Execution
from ..training import verdict
from ..training.reporter import Conclusion
from ..training.run import Run
from ..training.step import Progress
from ..training.validation import start_of_split

_SAMPLE_BYTES = 300
_USUAL_TOKENS_PER_BYTE = 0.2


class ClosingReport:
    """Makes the `Conclusion` of a run, on rank 0. Create it before the run's first step."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._settings = run.settings
        self._yardstick: concurrent.futures.Future[verdict.Yardstick] | None = None
        final = run.final_validation
        has_bits_per_byte = final and final.bits_per_byte_of_a_nat
        if final and has_bits_per_byte and run.settings.is_auto and run.backend.rank == 0:
            # Tracing the first step takes seconds, on one core. xz uses another meanwhile.
            pool = concurrent.futures.ThreadPoolExecutor(max_workers=1)
            self._yardstick = pool.submit(_measure_xz, run.corpus, final.covered.text)
            pool.shutdown(wait=False)

    def conclusion(
        self, progress: Progress, score: ValidationScore | None, epochs: float
    ) -> Conclusion:
        """Returns the score in words and, for a run of auto, all the rest."""
        settings = self._settings
        sentences = self._sentences_on(score) if score else []
        if progress.best_step not in (0, progress.step):
            sentences.append(_on_best_checkpoint(progress.best_step, settings.train.use_best))
        vocabulary = self._run.corpus.vocabulary()
        if not (settings.is_auto and vocabulary):
            return Conclusion(score, sentences)

        commands = _commands_to_try(settings.model_dir, holds_ids=vocabulary.holds_ids)
        if progress.best_step:  # Without validations, there is no curve to judge by.
            advice = self._advice(progress, epochs)
            sentences.append(advice.sentence)
            if advice.more_time_would_help:
                train = command_line("train", settings.model_dir)
                commands.append(f"{train} --minutes={settings.plan.minutes or DEFAULT_MINUTES:g}")
        sample = _sample(settings.model_dir, self._run.corpus, settings.init.seed)
        return Conclusion(score, sentences, sample, commands)

    def _advice(self, progress: Progress, epochs: float) -> verdict.Advice:
        extension = self._run.description.schedule_extension
        first_step = extension.start if extension else 0
        return verdict.advise(self._run.folder.history(), progress, first_step, epochs)

    def _sentences_on(self, score: ValidationScore) -> list[str]:
        sentences = [verdict.score_sentence(score)]
        if self._yardstick and score.bits_per_byte is not None:
            xz = self._yardstick.result()
            sentences.append(verdict.yardstick_sentence(score.bits_per_byte, xz))
        overlap = overlap_sentence(self._run.description.corpus["settings"], "valid")
        if overlap:
            sentences.append(overlap)
        return sentences


def _on_best_checkpoint(best_step: int, is_default: bool) -> str:
    if is_default:
        return f"Using the best checkpoint (step {best_step:,})."
    return f"The best checkpoint is that of step {best_step:,}: --eval_ckpt_path=best uses it."


def _measure_xz(corpus: Corpus, held_out_text: bytes) -> verdict.Yardstick:
    training = start_of_split(corpus, "train", verdict.XZ_TRAINING_BYTES)
    assert training
    bits_per_byte = verdict.xz_bits_per_byte(training.text, held_out_text)
    return verdict.Yardstick(bits_per_byte, training.is_whole_split)


def _sample(model_dir: Path, corpus: Corpus, seed: int) -> str:
    """Returns a few lines that the folder's default checkpoint writes."""
    uncompiled = Execution(inference_only=True)  # For so few tokens, compiling would not pay.
    model = load_text_model({"model_dir": str(model_dir)}, lambda _device: uncompiled)
    tokens = corpus.tokens("valid")
    size = corpus.text_bytes("valid")
    tokens_per_byte = tokens / size if tokens and size else _USUAL_TOKENS_PER_BYTE
    max_tokens = round(_SAMPLE_BYTES * tokens_per_byte) + 1
    config = GenerateConfig(top_p=0.9, max_tokens=max_tokens, seed=seed)
    return generation.sample(model, config).strip()


def _commands_to_try(model_dir: Path, *, holds_ids: bool) -> list[str]:
    line = "0 1 2" if holds_ids else "A line to score."
    return [
        f"{command_line('generate', model_dir)} --top_p=0.9",
        f"echo '{line}' | {command_line('score', model_dir)}",
        f"{command_line('eval', model_dir)} --eval_split=test --cache",
    ]


def command_line(command: str, model_dir: Path) -> str:
    """Returns a command on a model folder, quoted for the user's shell."""
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    return join(["transformer-xl", command, f"--model_dir={model_dir}"])
