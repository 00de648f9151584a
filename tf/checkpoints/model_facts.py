"""Collects what is known about a model, for the `info` command."""

import statistics
from typing import TYPE_CHECKING, Any

from ..config.command_settings import ModelPaths, RunSettings
from ..config.fields import FlagValues
from ..config.model_options import ModelConfig
from ..data.corpus_log import recorded_overlap
from ..nn.weight_specs import count_parameters
from ..system import startup
from . import onnx_folder
from .description import INPUT_FLAGS, Description, ValidationScore
from .history import curve
from .model_folder import ModelFolder, folder_of

if TYPE_CHECKING:
    from .saved_checkpoint import SavedCheckpoint

Facts = dict[str, Any]  # What `info --json` prints. A fact that is not known is left out.


def model_facts(paths: ModelPaths) -> Facts:
    """Returns the facts about the model folder, the checkpoint or the ONNX export at `paths`."""
    facts: Facts = {"name": str(paths.source)}
    folder = ModelFolder(paths.source)
    description = folder.description() if onnx_folder.is_onnx(folder.path) else None
    if description:
        facts["export"] = onnx_folder.verify(folder.path, description.model)
        facts |= _score_facts(description.score)
    else:
        folder = folder_of(paths.source)
        saved, newest = _open_checkpoints(paths, folder)
        description = saved.description
        facts["checkpoint"] = str(saved.checkpoint.prefix)
        facts |= _progress_facts(newest, folder)
        facts |= _score_facts(newest.score(newest.checkpoint.best_step or None))

    facts["parameters"] = count_parameters(description.model)
    facts["vocab_size"] = description.model.vocab_size
    vocabulary = folder.vocabulary()
    facts["tokens"] = vocabulary.kind if vocabulary else None
    if folder.description():  # Otherwise only the architecture is known.
        facts |= _recorded_facts(description)
    facts["settings"] = _settings(description, folder)
    return {name: value for name, value in facts.items() if value is not None}


def _open_checkpoints(
    paths: ModelPaths, folder: ModelFolder
) -> "tuple[SavedCheckpoint, SavedCheckpoint]":
    """Returns the checkpoint that `paths` means, and the newest one in its folder."""
    startup.start_tensorflow(cpu_only=True)
    from .saved_checkpoint import open_checkpoint

    meant = open_checkpoint(paths.source, lambda saved: saved, paths.which)
    if not folder.checkpoints():  # The checkpoint has a name of the user's choice.
        return meant, meant
    return meant, open_checkpoint(folder.path, lambda saved: saved, "newest")


def _progress_facts(newest: "SavedCheckpoint", folder: ModelFolder) -> Facts:
    """Returns how far the run has come. "updates" are its steps, and "passes" its epochs."""
    checkpoint = newest.checkpoint
    facts: Facts = {"updates": checkpoint.step}
    train_tokens = newest.description.corpus.get("train_tokens")
    if train_tokens:
        facts["train_tokens"] = train_tokens
        facts["passes"] = checkpoint.tokens_read / train_tokens or None
    speeds = curve(folder.history(checkpoint.step), "train_throughput")
    if speeds:
        facts["minutes_trained"] = speeds[-1].minutes
        facts["train_throughput"] = statistics.median(point.value for point in speeds)
    return facts


def _score_facts(score: ValidationScore | None) -> Facts:
    if score is None:
        return {}
    return {
        "valid_loss": score.loss,
        "valid_perplexity": score.perplexity,
        "valid_bits_per_byte": score.bits_per_byte,
        "best_step": score.step,
        # Only a final validation has these three.
        "valid_tokens": score.tokens,
        "valid_is_whole_split": score.is_whole_split if score.text_digest else None,
        "valid_text_digest": score.text_digest,
    }


def _recorded_facts(description: Description) -> Facts:
    corpus_record = description.corpus.get("settings", {})
    return {
        "context": vars(description.context),
        "written_by": description.written_by,
        "corpus_digest": corpus_record.get("text"),
        # The fractions of the valid split that also occur in the training text, and in that of the
        # model that this one was fine-tuned from.
        "valid_overlap": recorded_overlap(corpus_record, "overlap").get("valid"),
        "valid_parent_overlap": recorded_overlap(corpus_record, "parent_overlap").get("valid"),
        "changed_at": description.changed_at or None,
    }


def _settings(description: Description, folder: ModelFolder) -> FlagValues:
    """Returns the flags of the run, without the paths of its outputs."""
    flags = ModelConfig.among(vars(description.model))
    if folder.description():
        flags = description.flags(folder.path)
    known = RunSettings.flags()
    flags = {name: flags[name] for name in flags if name in INPUT_FLAGS or not known[name].path}
    return flags | {"cutoffs": description.model.cutoffs[1:-1]}  # As --cutoffs spells them.
