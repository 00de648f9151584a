"""model.json: what a model is, how it was trained, and how good it is."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..compat.model_formats import MODEL_FORMAT
from ..config import VERSION
from ..config.command_settings import RunSettings
from ..config.corpus_options import CorpusConfig
from ..config.fields import FlagValues, Settings, is_path, lists_to_tuples, setting, without
from ..config.inference_options import CacheConfig
from ..config.model_options import ContextConfig, ModelConfig
from ..config.training_options import MAX_STEPS, ScheduleExtension
from ..data_utils import Corpus
from ..exp_utils import perplexity
from ..nn.weight_specs import weight_specs
from ..system.errors import UserError

# The flags that name a run's inputs.
INPUT_FLAGS = ("data_dir", "record_info_dir", "corpus_info_path", "vocabulary", "warm_start_path")
# The keys of `Description.changed_at` that are not flags.
TEXT_CHANGED = "train_text"
VOCABULARY_GREW = "vocab_size"

# These settings only decide which weights exist, so for some sizes two values give one model.
_SETTINGS_OF_SHAPES = ("div_val", "proj_share_all_but_first", "proj_same_dim")
_JSON_TYPES: dict[str, Any] = {
    "model": dict,
    "context": dict,
    "vocabulary": str | None,
    "training": dict,
    "places": dict,
    "corpus": dict,
    "fitted": dict,
    "stretch": dict | None,
    "changed_at": dict,
    "score": dict | None,
    "awaits_score": bool,
    "written_by": str,
}


class ValidationScore(Settings):
    """A checkpoint's score on the valid split. What is not known is None.

    No command has these flags. They are settings so that they are checked as model.json is read.
    """

    step: int = setting(0, "The step of the checkpoint.", minimum=0, maximum=MAX_STEPS)
    loss: float = setting(0.0, "The mean loss, in nats per token.")
    bits_per_byte: float | None = setting(None, "The same, if tokens stand for exact bytes.")
    tokens: int | None = setting(None, "The number of tokens that were scored.", minimum=0)
    is_whole_split: bool = setting(False, "Whether those are known to be all of the split.")
    text_digest: str | None = setting(None, "Identifies their text, whatever the tokenizer.")

    @property
    def perplexity(self) -> float:
        return perplexity(self.loss)


@dataclasses.dataclass(frozen=True)
class Description:
    """The content of model.json."""

    model: ModelConfig
    context: ContextConfig  # That of evaluation. The context of training is in `training`.
    vocabulary: str | None = None  # The vocabulary's fingerprint.
    training: FlagValues = dataclasses.field(default_factory=dict)  # The run's other flags.
    # For each of INPUT_FLAGS, its path from the model folder and then its absolute path.
    input_paths: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    # "settings" is `Corpus.settings()`, and "train_tokens" is the length of the training text.
    corpus: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The values for the continuous cache that were fitted when the model was shared.
    fitted: dict[str, Any] = dataclasses.field(default_factory=dict)
    schedule_extension: ScheduleExtension | None = None  # The last that --minutes has added.
    # What resumes have changed about the training, each with the step of its first change.
    changed_at: dict[str, int] = dataclasses.field(default_factory=dict)
    score: ValidationScore | None = None  # From the last final validation.
    awaits_score: bool = False  # Whether the run has still to reach its final validation.
    written_by: str = VERSION

    def to_json(self) -> dict[str, Any]:
        """Returns the content of model.json, where two fields have other names."""
        fields = dataclasses.asdict(self)
        fields["places"] = fields.pop("input_paths")
        fields["stretch"] = fields.pop("schedule_extension")
        return {"format_version": MODEL_FORMAT.version, **fields}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Description":
        """Reads what `to_json` gave. Anything may be damaged, so every value is checked."""
        fields = {key: content[key] for key in _JSON_TYPES if key in content}
        for key, value in fields.items():
            _require_valid(key, isinstance(value, _JSON_TYPES[key]))
        _require_valid("context", fields["context"].keys() == ContextConfig.flags().keys())
        _check_corpus(fields.get("corpus", {}))
        _check_fitted(fields.get("fitted", {}))
        for paths in fields.get("places", {}).values():
            _require_valid("places", isinstance(paths, list) and all(map(is_path, paths)))
        _require_valid("changed_at", _are_integers(fields.get("changed_at", {}).values()))

        extension = fields.pop("stretch", None)
        score = fields.get("score")
        fields["model"] = ModelConfig(**fields["model"])
        fields["context"] = ContextConfig(**fields["context"])
        fields["training"] = _checked_flags(fields.get("training", {}))
        fields["input_paths"] = fields.pop("places", {})
        fields["schedule_extension"] = ScheduleExtension(**extension) if extension else None
        fields["score"] = ValidationScore(**score) if score else None
        return cls(**fields)

    def flags(self, folder: Path) -> FlagValues:
        """Returns everything that is recorded as flags of `train`, for a model in `folder`."""
        # An imported model has no `training`, and so its one context is used for both.
        flags = vars(self.context) | self.training | ModelConfig.among(vars(self.model))
        return without(flags, INPUT_FLAGS) | self.inputs(folder)

    def inputs(self, folder: Path) -> dict[str, str]:
        """Returns where the run's inputs are now, for a model in `folder`.

        An input may have moved with the folder, have stayed, or be found by the path as it was
        typed. One that is gone is given by its old absolute path.
        """
        inputs = {}
        for name in INPUT_FLAGS:
            recorded = self.input_paths.get(name)
            if recorded:
                paths = [os.path.normpath(folder.resolve() / path) for path in recorded]
                as_typed = self.training.get(name) or paths[-1]
                existing = [path for path in (*paths, as_typed) if _exists(path)]
                inputs[name] = existing[0] if existing else paths[-1]
        return inputs

    def corpus_record(self, folder: Path) -> dict[str, Any] | None:
        """Returns the recorded `Corpus.settings()`, with the path that the corpus has now."""
        record: dict[str, Any] | None = self.corpus.get("settings")
        if not record:
            return None
        path = self.inputs(folder).get("data_dir")
        return record | {"path": os.path.realpath(path)} if path else record

    def require_corpus(self, corpus: Corpus, given: Mapping[str, Any], where: Path) -> None:
        """Refuses a corpus, or `given` flags, that contradict the model, which lies at `where`."""
        vocabulary = corpus.vocabulary() if self.vocabulary else None
        has_other_tokens = vocabulary is not None and vocabulary.fingerprint != self.vocabulary
        if has_other_tokens or corpus.info.vocab_size != self.model.vocab_size:
            raise UserError(
                f"{where} has a vocabulary of {self.model.vocab_size} tokens, but this corpus has"
                f" another vocabulary, of {corpus.info.vocab_size} tokens. Name the model's own"
                " corpus with --data_dir, and leave out flags such as --tokenizer. To train a new"
                " model, choose another --model_dir."
            )
        architecture = ModelConfig.among(given)
        if "cutoffs" in given:
            architecture["cutoffs"] = corpus.info.cutoffs
        require_agreement(self.model, architecture, where)

    def for_other_weights(self, old_folder: Path, new_folder: Path) -> "Description":
        """Returns the description for a new folder whose weights derive from this run's.

        What was measured with the run's own weights is left out.
        """
        paths = input_paths_of(self.inputs(old_folder), new_folder)
        return dataclasses.replace(
            self, input_paths=paths, fitted={}, score=None, awaits_score=False
        )


def _checked_flags(training: Mapping[str, Any]) -> FlagValues:
    """Checks the recorded flags as if they had been typed, and drops those that are unknown."""
    known = RunSettings.flags()
    checked = {}
    for name, value in lists_to_tuples(training).items():
        if name in known and known[name].recorded != "never":
            known[name].check(value)
            checked[name] = value
    return checked


def _check_corpus(corpus: Mapping[str, Any]) -> None:
    tokens = corpus.get("train_tokens") or 0
    _require_valid("train_tokens", type(tokens) is int and 0 <= tokens < 2**63)
    record = corpus.get("settings", {})
    _require_valid("corpus", isinstance(record, dict) and is_path(record.get("path", "")))
    _require_valid("parts", all(isinstance(part, str) for part in record.get("parts", [])))
    CorpusConfig.of(record)  # Making the settings checks them.


def _check_fitted(fitted: Mapping[str, Any]) -> None:
    CacheConfig.of(fitted)
    _require_valid("passages", _are_integers(fitted.get("passages", [])))


def _are_integers(values: Any) -> bool:
    return all(type(value) is int for value in values)


def _require_valid(key: str, is_valid: bool) -> None:
    if not is_valid:
        raise UserError(f'"{key}" has no valid value.')


def _exists(path: str) -> bool:
    """Returns whether `path` is a file, a folder or the prefix of a checkpoint."""
    # Unlike Path.exists, this also returns False for a name that is too long.
    return os.path.exists(path) or os.path.exists(f"{path}.index")  # noqa: PTH110


def input_paths_of(flags: Mapping[str, Any], folder: Path) -> dict[str, list[str]]:
    """Returns `Description.input_paths` for the inputs among `flags`, and a model in `folder`."""
    input_paths = {}
    for name in INPUT_FLAGS:
        if flags.get(name):
            # A link itself is not followed, because a linked text is prepared beside the link.
            path = Path(flags[name]).absolute()
            absolute = os.path.normpath(path.parent.resolve() / path.name)
            input_paths[name] = [_relative_path(absolute, folder), absolute]
    return input_paths


def _relative_path(path: str, folder: Path) -> str:
    try:
        # With forward slashes, the folder can be moved to any system.
        return Path(os.path.relpath(path, folder.resolve())).as_posix()
    except ValueError:  # On Windows, no relative path leads to another drive.
        return path


def differences(model: ModelConfig, fields: Mapping[str, Any]) -> list[str]:
    """Returns the names of those `fields` whose values describe another model than `model`."""
    return [name for name, value in fields.items() if _describes_another(model, name, value)]


def _describes_another(model: ModelConfig, name: str, value: Any) -> bool:
    if name not in _SETTINGS_OF_SHAPES:
        return bool(value != getattr(model, name))
    try:
        changed = dataclasses.replace(model, **{name: value})
    except UserError:
        return True
    return weight_specs(changed) != weight_specs(model)


def require_agreement(model: ModelConfig, flags: Mapping[str, Any], where: Path) -> None:
    """Refuses `flags` of the architecture that contradict `model`, which lies at `where`."""
    names = differences(model, flags)
    if names:
        listed = "; ".join(f"--{name}={getattr(model, name)}, not {flags[name]}" for name in names)
        raise UserError(
            f"{where} holds a model with {listed}. Leave the architecture's flags out, or choose"
            " another model folder."
        )


def with_vocab_size(model: ModelConfig, vocab_size: int) -> ModelConfig:
    """Returns `model` with more tokens. They join the last cluster, so the old ids stay valid."""
    cutoffs = (*model.cutoffs[:-1], vocab_size) if model.cutoffs else ()
    return dataclasses.replace(model, vocab_size=vocab_size, cutoffs=cutoffs)
