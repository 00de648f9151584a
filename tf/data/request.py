"""Which settings a command means for its corpus.

A flag that was given wins. Then comes what the command's model recorded, then what `prepare` was
given, and then the default.
"""

import dataclasses
import enum
import functools
from pathlib import Path
from typing import Any

from ..config.corpus_options import (
    DATASETS,
    DATASETS_OF_WORDS,
    READING_FLAGS,
    SPLITS,
    TOKEN_FLAGS,
    CorpusConfig,
    codec_name,
)
from ..system.errors import UserError
from ..system.text_files import TextFile
from ..tokenization.wikitext import is_raw_prose
from ..vocabulary import Vocabulary
from .corpus_files import CorpusFiles, find_corpus_files
from .corpus_info import CorpusInfo
from .id_settings import IdSettings
from .model_text import FLAGS_FOR_READING, ModelText
from .prepared_ids import PreparedIds
from .read_corpus import EarlierReading
from .store import Store

_VOCABULARY_LIMITS = ("min_count", "max_vocab")
_NVIDIA_DEFAULT_DATASET = "wt103"


class Purpose(enum.Enum):
    PREPARE = enum.auto()
    TRAIN = enum.auto()  # A new run, or with a model that model's resume.
    FINE_TUNE = enum.auto()
    READ = enum.auto()  # Any command that writes nothing beside the corpus.


@dataclasses.dataclass(frozen=True)
class CorpusRequest:
    """A command's corpus flags, in `config`, and the `model` that it uses or starts from."""

    store: Store
    config: CorpusConfig
    purpose: Purpose = Purpose.READ
    model: ModelText | None = None

    @property
    def resumes(self) -> bool:
        return self.purpose is Purpose.TRAIN and self.model is not None

    @functools.cached_property
    def given_flags(self) -> dict[str, Any]:
        """The flags that were given and may change the ids, as --cutoffs does not."""
        flags = vars(self.config) | {"cutoffs": None, "encoding": codec_name(self.config.encoding)}
        return {name: value for name, value in flags.items() if value is not None}

    @property
    def names_tokens(self) -> bool:
        return any(name in self.given_flags for name in TOKEN_FLAGS)

    @functools.cached_property
    def earlier_reading(self) -> EarlierReading | None:
        """What the model's run has read, if this command goes on with that run's corpus."""
        model = self.model
        if not model or model.is_parent or self.config.vocabulary:
            return None
        return model.earlier_reading if self.resumes or model.ids else None

    def find_files(self) -> CorpusFiles:
        unread_before = self.earlier_reading.lost_files if self.earlier_reading else None
        return find_corpus_files(self.store.text_path, self.settings, unread_before)

    # The vocabulary.

    @functools.cached_property
    def vocabulary(self) -> Vocabulary | None:
        """The vocabulary whose ids must be kept: the model's, or that of --vocabulary."""
        named = None
        if self.config.vocabulary:
            named = Vocabulary.open(Path(self.config.vocabulary).expanduser())
        vocabulary = self.model.vocabulary if self.model else named
        conflict = vocabulary and self._flag_that_contradicts(vocabulary, named)
        if vocabulary and conflict:
            owner = "The model has" if self.model else "--vocabulary names"
            raise UserError(
                f"{owner} a vocabulary of kind {vocabulary.kind}, which fixes the tokens. Leave"
                f" --{conflict} out."
            )
        return vocabulary

    def _flag_that_contradicts(
        self, vocabulary: Vocabulary, named: Vocabulary | None
    ) -> str | None:
        if self.config.tokenizer not in (None, vocabulary.kind):
            return "tokenizer"
        # A resume may repeat the flags that made the vocabulary, or any if they were not recorded.
        record = self.model.record if self.model else {}
        can_check = not self.model or self.model.is_parent or "tokenizer" in record
        for name in _VOCABULARY_LIMITS if can_check and not self.config.add_words else ():
            if self.given_flags.get(name) not in (None, record.get(name)):
                return name
        # The model may have added tokens at the end, and the last named one may be our line end.
        if named and vocabulary.tokens[: len(named) - 1] != named.tokens[:-1]:
            return "vocabulary"
        return None

    def vocabulary_to_keep(self) -> Vocabulary | None:
        """Returns `vocabulary`, or else the one that `prepare` was given and has stored."""
        if self.vocabulary or not (self.settings.vocabulary and self.store.default):
            return self.vocabulary
        return self.store.default.ids.vocabulary

    def info_of(self, ids: PreparedIds | None) -> CorpusInfo:
        """Returns the vocabulary's size and the cutoffs that the command is to use.

        --cutoffs wins, then --corpus_info_path, then the model, and then the corpus's own.
        """
        store = self.store
        info = store.given_info or store.own_info
        if ids:
            self._require_info_fits(ids)
            info = store.given_info or store.info_of(ids)
            model = self.model.vocabulary if self.model and not store.given_info else None
            if model and model.cutoffs is not None and len(model) == ids.vocab_size:
                info = info._replace(cutoffs=model.cutoffs)
        assert info
        return info.with_cutoffs(self.config.cutoffs)

    def _require_info_fits(self, ids: PreparedIds) -> None:
        """Refuses a corpus-info.json that is not ours to rewrite, if it describes other ids."""
        store = self.store
        info = store.given_info
        if not info and store.has_nvidia_info_for(ids) and self.purpose is not Purpose.PREPARE:
            info = store.own_info
        if info and info.vocab_size != ids.vocab_size:
            raise UserError(
                f"{store.given_info_path or store.own_info_path} has a vocabulary of"
                f" {info.vocab_size}, but the text in {store.text_path} gives {ids.vocab_size}. If"
                " the text was edited, run `prepare` on it; otherwise check --data_dir and"
                " --corpus_info_path."
            )

    # The other settings.

    @functools.cached_property
    def settings(self) -> IdSettings:
        """The settings for ids that are made by today's rules."""
        dataset = self._dataset()
        values = self._settings_from_prepare(dataset) | self._settings_from_model()
        # A flag replaces the inherited ones that it excludes.
        for group in (
            ("text_field", "plain_text"),
            ("documents", "group_by", "document_separator"),
        ):
            if any(name in self.given_flags for name in group):
                values |= dict.fromkeys(group)
        values |= self.given_flags | {"dataset": dataset, "held_out": None}
        if self.vocabulary:
            values |= self._settings_for(self.vocabulary)
        values["tokenizer"] = values.get("tokenizer") or DATASETS[dataset].kind
        settings = IdSettings.from_values(values)
        settings.require_consistent()
        return settings

    def _settings_from_prepare(self, dataset: str) -> dict[str, Any]:
        default = self.store.default
        if not (default and default.lends_flags and default.ids.settings.dataset == dataset):
            return {}
        values = dict(vars(default.ids.settings))
        if self.vocabulary or self.names_tokens:
            values |= dict.fromkeys(["vocabulary", "add_words", "grows", "adds_document_end"])
        if self.vocabulary or self.config.tokenizer not in (None, values["tokenizer"]):
            values |= dict.fromkeys(_VOCABULARY_LIMITS)
        return values

    @functools.cached_property
    def _model_settings(self) -> dict[str, Any]:
        """The settings of the model's ids, if they are meant for this corpus too."""
        goes_on_as_before = self.resumes and not self.config.vocabulary
        if self.model and (goes_on_as_before or self.model.is_this_corpus):
            return dict(self.model.settings)
        return {}

    def _settings_from_model(self) -> dict[str, Any]:
        if not self._model_settings:
            return {}
        names: tuple[str, ...] = FLAGS_FOR_READING
        if self.purpose is not Purpose.FINE_TUNE:  # There they would limit --add_words.
            names += _VOCABULARY_LIMITS
        return {name: self._model_settings.get(name) for name in names}

    def _settings_for(self, vocabulary: Vocabulary) -> dict[str, Any]:
        if self.model:
            grows = self.purpose is Purpose.FINE_TUNE
        else:  # One that has cutoffs is a model's, and must go on fitting that model's weights.
            grows = bool(self.config.add_words) or vocabulary.cutoffs is None
        own = self._model_settings
        identity = [
            vocabulary.fingerprint,
            vocabulary.style,
            vocabulary.lower_case,
            vocabulary.cutoffs,
        ]
        return {
            "vocabulary": " ".join(map(str, identity)),
            "tokenizer": vocabulary.kind,
            "grows": grows,
            "adds_document_end": grows,
            "add_words": grows and self.config.add_words,
            "counted_here": own.get("counted_here") or not own.get("vocabulary", True),
        }

    # The data set.

    @functools.cached_property
    def assumes_dataset(self) -> bool:
        """Whether the text counts as wt103 only because that is NVIDIA's default for `prepare`."""
        store = self.store
        if self.config.dataset or self._dataset_of_folder_name():
            return False
        if store.dataset:
            return bool(store.default and store.default.assumed_dataset)
        return self.purpose is Purpose.PREPARE and _is_split_into_words(store.text_path)

    def _dataset(self) -> str:
        self._require_no_contradiction()
        stated = self.config.dataset or self._model_settings.get("dataset")
        if stated in DATASETS:
            return str(stated)
        usual = self.store.dataset or self._dataset_of_folder_name()
        if not usual and self.assumes_dataset:
            usual = _NVIDIA_DEFAULT_DATASET
        if usual is None or usual not in DATASETS:
            return "custom"
        # Other tokens than a standard data set's own make its text a custom corpus.
        if self.store.dataset and not self.assumes_dataset:
            is_custom = self._differs_from(usual) and usual in DATASETS_OF_WORDS
        else:
            is_custom = self._differs_from(usual) or self.names_tokens
        return "custom" if is_custom else usual

    def _differs_from(self, dataset: str) -> bool:
        kind = self.vocabulary.kind if self.vocabulary else self.config.tokenizer
        custom_flags = ("add_words", *_VOCABULARY_LIMITS, *READING_FLAGS)
        return kind not in (None, DATASETS[dataset].kind) or any(
            map(self.given_flags.get, custom_flags)
        )

    def _dataset_of_folder_name(self) -> str | None:
        path = self.store.text_path
        names = (name for name, dataset in DATASETS.items() if dataset.folder == path.name)
        return next(names, None) if path.is_dir() else None

    def _require_no_contradiction(self) -> None:
        store = self.store
        flag = self.config.dataset
        infos = {store.own_info_path: store.own_info, store.given_info_path: store.given_info}
        for path, info in infos.items():
            if info and flag not in (None, info.dataset):
                raise UserError(
                    f"--dataset={flag} contradicts {path}, which says {info.dataset}. Leave the"
                    f" flag out, or give --dataset={info.dataset}. To read the same text as {flag},"
                    " copy its text files to a new folder."
                )


def _is_split_into_words(folder: Path) -> bool:
    """Returns whether a folder has NVIDIA's three files, and they hold neither prose nor JSON."""
    if not all((folder / f"{split}.txt").is_file() for split in SPLITS):
        return False
    start = TextFile(folder / "train.txt").head().decode(errors="replace")
    is_json = start.lstrip().startswith('{"')
    return not (is_json or is_raw_prose((word, 1) for word in start.split()))
