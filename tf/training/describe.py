"""Makes the model.json of a run that starts or resumes."""

import dataclasses
from pathlib import Path

from ..checkpoints.description import (
    TEXT_CHANGED,
    VOCABULARY_GREW,
    Description,
    input_paths_of,
    with_vocab_size,
)
from ..config.command_settings import RunSettings
from ..config.corpus_options import CorpusConfig
from ..config.model_options import ContextConfig, DropoutConfig
from ..config.training_options import OptimizerConfig
from ..data_utils import Corpus
from ..nn.execution import choose_cpu_workers
from ..system.console import log
from .resume import StartingPoint

# A resume has no use for these flags, but the record of how the run began keeps them.
_FLAGS_OF_THE_BEGINNING = ("warm_start_path", *CorpusConfig.flags())
# If a resume changes one of these, no single command would repeat the run.
_HYPERPARAMETERS = (
    *(name for name in OptimizerConfig.flags() if name != "jit_optimizer"),
    *DropoutConfig.flags(),
    *ContextConfig.flags(),
    *("train_steps", "train_batch_size", "batch_chunk", "rotate", "seed"),
)


def describe_run(
    settings: RunSettings, corpus: Corpus, start: StartingPoint, ranks: int
) -> Description:
    """Returns the description of a run on `ranks` ranks."""
    vocab_size = corpus.info.vocab_size
    if start.saved:
        model = with_vocab_size(start.saved.description.model, vocab_size)
        fingerprint = start.saved.description.vocabulary
    else:
        model = settings.new_model(vocab_size, corpus.info.cutoffs)
        fingerprint = None
    vocabulary = corpus.vocabulary()

    flags = settings.flags_to_record()
    flags["cutoffs"] = model.cutoffs or (0,)
    flags["train_steps"] = start.progress.train_steps
    if flags["shares"] is None:
        # The number of CPU workers decides the dropout masks, so an exact resume needs it.
        batch_size = settings.train.micro_batch_size // ranks
        tgt_len = settings.context.tgt_len
        flags["shares"] = choose_cpu_workers(settings.device, model, batch_size, tgt_len)

    description = Description(
        model,
        settings.evaluation_context,
        vocabulary.fingerprint if vocabulary else fingerprint,
        training=flags,
        input_paths=input_paths_of(flags, settings.model_dir),
        corpus={"settings": corpus.settings(), "train_tokens": corpus.tokens("train") or 0},
        schedule_extension=start.schedule_extension,
        awaits_score=settings.train.final_validation,
    )
    if start.saved and start.resumes:
        before = start.saved.description
        return _with_record_of(before, description, settings.model_dir, start.progress.step)
    return description


def _with_record_of(before: Description, now: Description, folder: Path, step: int) -> Description:
    """Returns `now`, with what `before` says about the run up to its resume at `step`."""
    flags = dict(now.training)
    inputs = dict(now.training)
    old_inputs = before.inputs(folder)
    for name in _FLAGS_OF_THE_BEGINNING:
        if name in before.training and name != "cutoffs":
            flags[name] = before.training[name]
            inputs[name] = old_inputs.get(name)
    return dataclasses.replace(
        now,
        training=flags,
        input_paths=input_paths_of(inputs, folder),
        changed_at=dict.fromkeys(_changes(before, now), step) | before.changed_at,
        score=None if _text_changed(before, now, "text") else before.score,
    )


def _changes(before: Description, now: Description) -> list[str]:
    """Returns the keys of `Description.changed_at` for what a resume has changed."""
    changes = [name for name in _changed_flags(before, now) if name in _HYPERPARAMETERS]
    if now.schedule_extension != before.schedule_extension:
        changes = ["minutes", *(name for name in changes if name != "train_steps")]
    if _text_changed(before, now, "train_ids"):
        changes.append(TEXT_CHANGED)
    if now.model.vocab_size > before.model.vocab_size:
        changes.append(VOCABULARY_GREW)
    return changes


def _changed_flags(before: Description, now: Description) -> list[str]:
    return [name for name in now.training if _flag_changed(before, now, name)]


def _flag_changed(before: Description, now: Description, name: str) -> bool:
    return name in before.training and before.training[name] != now.training[name]


def _text_changed(before: Description, now: Description, key: str) -> bool:
    """Compares a digest in the corpus's record: "text" of all files, or "train_ids" of train."""
    old, new = (each.corpus.get("settings", {}).get(key) for each in (before, now))
    return bool(old and new and old != new)


def log_changes(before: Description, now: Description, given_names: set[str]) -> None:
    """Tells the user which of the given flags, and what in the corpus, a resume changes."""
    known = RunSettings.flags()
    changes = [
        f"--{name} from {before.training[name]} to {now.training[name]}"
        for name in sorted(_changed_flags(before, now))
        if name in given_names and name != "minutes" and known[name].is_portable
    ]
    if _text_changed(before, now, "train_ids"):
        changes.append("the training text")
    if now.model.vocab_size > before.model.vocab_size:
        changes.append(
            f"the vocabulary from {before.model.vocab_size:,} to {now.model.vocab_size:,} tokens"
        )
    if changes:
        log.info("Changed since then: %s", ", ".join(changes))
