"""model.json: what a model is, and the recipe that trained it."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..compat.model_formats import MODEL_FORMAT
from ..config import VERSION
from ..config.command_settings import RunSettings
from ..config.corpus_options import CorpusConfig
from ..config.fields import from_json, is_path
from ..config.inference_options import CacheConfig
from ..config.model_options import ContextConfig, ModelConfig
from ..config.training_options import ScheduleExtension
from ..data_utils import Corpus
from ..nn.weight_specs import weight_specs
from ..system.errors import UserError

INPUT_FLAGS = ("data_dir", "record_info_dir", "corpus_info_path", "vocabulary", "warm_start_path")
# These only say which weights there are, so for some sizes they mean nothing.
_OF_SHAPES_ALONE = ("div_val", "proj_share_all_but_first", "proj_same_dim")
_NOT_OBJECTS = {"vocabulary": str | None, "written_by": str, "stretch": dict | None}


@dataclasses.dataclass(frozen=True)
class Description:
    """`context` is for evaluation, and `vocabulary` a fingerprint. `training` has the run's flags.

    For each of its input paths, `places` has the way there from the model folder, then the whole
    path. `corpus` has the `settings` that the text was read with, and its `train_tokens`. `fitted`
    has a shared model's values for the continuous cache.
    """

    model: ModelConfig
    context: ContextConfig
    vocabulary: str | None = None
    training: dict[str, Any] = dataclasses.field(default_factory=dict)
    places: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    corpus: dict[str, Any] = dataclasses.field(default_factory=dict)
    fitted: dict[str, Any] = dataclasses.field(default_factory=dict)
    stretch: ScheduleExtension | None = None
    written_by: str = VERSION

    def to_json(self) -> dict[str, Any]:
        return {"format_version": MODEL_FORMAT.version, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Description":
        """Each setting is checked as if it had been typed."""
        fields = {name: value for name, value in fields.items() if name in cls.__annotations__}
        for name, value in fields.items():
            _require(name, isinstance(value, _NOT_OBJECTS.get(name, dict)))
        found: Any = cls(**fields)  # Its parts are still plain JSON.
        read_as, tokens = found.corpus.get("settings", {}), found.corpus.get("train_tokens") or 0
        _require("context", found.context.keys() == ContextConfig.flags().keys())
        _require("train_tokens", type(tokens) is int and 0 <= tokens < 2**63)
        _require("corpus", isinstance(read_as, dict) and is_path(read_as.get("path", "")))
        _require("parts", all(isinstance(part, str) for part in read_as.get("parts", [])))
        for paths in found.places.values():
            _require("places", isinstance(paths, list) and all(map(is_path, paths)))
        CorpusConfig.of(read_as)
        CacheConfig.of(found.fitted)
        _require("passages", all(type(n) is int for n in found.fitted.get("passages", [])))
        flags = {name: flag for name, flag in RunSettings.flags().items() if flag.kept != "never"}
        training = {n: v for n, v in from_json(found.training).items() if n in flags}
        for name, value in training.items():
            flags[name].check(value)
        return dataclasses.replace(
            found,
            model=ModelConfig(**found.model),
            context=ContextConfig(**found.context),
            training=training,
            stretch=ScheduleExtension(**found.stretch) if found.stretch else None,
        )

    def flags(self, folder: Path) -> dict[str, Any]:
        """All that it records, as flags of `train`. An imported model has only one context."""
        own = vars(self.context) | self.training | ModelConfig.among(vars(self.model))
        return {n: v for n, v in own.items() if n not in INPUT_FLAGS} | self.inputs(folder)

    def inputs(self, folder: Path) -> dict[str, str]:
        """Where the run's inputs are now, if they moved with `folder`, stayed, or are as typed."""
        found = {}
        for name, places in self.places.items():
            if name in INPUT_FLAGS and places:
                paths = [os.path.normpath(folder.resolve() / place) for place in places]
                options = (*paths, self.training.get(name) or paths[-1])
                found[name] = next(filter(_is_there, options), paths[-1])
        return found

    def corpus_record(self, folder: Path) -> dict[str, Any] | None:
        """What the model recorded of its corpus, with the place where that is now."""
        record, place = self.corpus.get("settings"), self.inputs(folder).get("data_dir")
        return record | {"path": os.path.realpath(place)} if record and place else record or None

    def require_corpus(self, corpus: Corpus, given: Mapping[str, Any], where: Path) -> None:
        """Refuses `given` flags, or a corpus, that the model at `where` contradicts."""
        size, vocabulary = self.model.vocab_size, self.vocabulary and corpus.vocabulary()
        is_other = vocabulary and vocabulary.fingerprint != self.vocabulary
        if is_other or corpus.info.vocab_size != size:
            raise UserError(
                f"{where} has a vocabulary of {size} tokens, and this corpus another vocabulary, of"
                f" {corpus.info.vocab_size}. Name the model's own corpus with --data_dir, and leave"
                " out flags for tokens. To train a new model, choose another --model_dir."
            )
        cutoffs = {"cutoffs": corpus.info.cutoffs} if "cutoffs" in given else {}
        require_agreement(self.model, ModelConfig.among(given) | cutoffs, where)

    def without_paths(self) -> "Description":
        flags = RunSettings.flags()
        training = {name: value for name, value in self.training.items() if flags[name].is_recipe}
        # Its text's digest stays, so that it will know that text's splits.
        read_as = {n: v for n, v in self.corpus.get("settings", {}).items() if n != "path"}
        corpus = {"settings": read_as, "train_tokens": self.corpus.get("train_tokens", 0)}
        return dataclasses.replace(self, training=training, places={}, corpus=corpus)


def places_of(flags: Mapping[str, Any], folder: Path) -> dict[str, list[str]]:
    """The `places` of the input paths among `flags`, for a description in `folder`."""
    # A link keeps its name: the prepared files of a linked text lie beside the link.
    paths = {name: Path(flags[name]).absolute() for name in INPUT_FLAGS if flags.get(name)}
    whole = {name: os.path.normpath(p.parent.resolve() / p.name) for name, p in paths.items()}
    return {name: [os.path.relpath(path, folder.resolve()), path] for name, path in whole.items()}


def differences(model: ModelConfig, fields: Mapping[str, Any]) -> list[str]:
    """The names of those `fields` that describe another model."""

    def differs(name: str) -> bool:
        if name not in _OF_SHAPES_ALONE:
            return bool(fields[name] != getattr(model, name))
        try:
            return weight_specs(dataclasses.replace(model, **{name: fields[name]})) != weight_specs(
                model
            )
        except UserError:
            return True

    return list(filter(differs, fields))


def require_agreement(model: ModelConfig, flags: Mapping[str, Any], where: Path) -> None:
    if names := differences(model, flags):
        listed = "; ".join(f"--{name}={getattr(model, name)}, not {flags[name]}" for name in names)
        raise UserError(
            f"{where} holds a model with {listed}. Leave the architecture's flags out, or choose"
            " another model folder."
        )


def _is_there(path: str) -> bool:
    return os.path.exists(path) or os.path.exists(f"{path}.index")  # noqa: PTH110


def _require(field: str, is_sound: bool) -> None:
    if not is_sound:
        raise UserError(f'"{field}" has no valid value.')
