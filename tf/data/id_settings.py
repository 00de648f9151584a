"""All the settings that, together with the text, decide a corpus's ids."""

from collections.abc import Mapping
from typing import Any

from ..config.corpus_options import DATASETS, READING_FLAGS, CorpusConfig, Dataset
from ..system.errors import UserError

_SMALLEST_BPE = 256  # A token for each byte.


class IdSettings(CorpusConfig):
    """The corpus flags, with every default filled in that changes the ids.

    A manifest and a model store these. `vocabulary` is no path here, but identifies the vocabulary
    that was given, wherever that now is.
    """

    grows: bool | None = None  # The given vocabulary gets the text's new characters or ids.
    adds_document_end: bool | None = None  # It also gets the end-of-document token, if needed.
    # Its words were counted in this very text, so the rules for raw text do not apply.
    counted_here: bool | None = None
    # None for today's rules. For a run that resumed on a changed text, the key of the ids whose
    # held-out text it kept. compat/corpus_splits.py has the values of earlier releases.
    held_out: str | None = None

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> "IdSettings":
        """Takes flags or JSON. A flag that is off equals one that was left out."""
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in values.items()
            if value or (name, value) == ("document_separator", "")  # That turns the default off.
        }
        return cls(**fields)

    def to_json(self) -> dict[str, Any]:
        values = vars(self).items()
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values}

    @property
    def is_custom(self) -> bool:
        return self.dataset in (None, "custom")

    @property
    def rules(self) -> Dataset:
        return DATASETS[self.dataset or "custom"]

    def reads_like(self, other: "IdSettings") -> bool:
        """Returns whether both read the same documents from a corpus, whatever their tokens."""
        names = ("dataset", "encoding", *READING_FLAGS)
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def require_consistent(self) -> None:
        """Refuses a flag that cannot apply."""
        if not self.is_custom:
            self._require_no_custom_flags()
        if self.add_words and not (self.vocabulary and self.tokenizer == "word"):
            raise UserError(
                "--add_words needs a model of words, named by --warm_start_path or --vocabulary."
            )
        if self.min_count and self.tokenizer != "word":
            raise UserError(
                f"--min_count is for words, not for --tokenizer={self.tokenizer}. Leave it out."
            )
        if self.max_vocab and self.tokenizer not in ("word", "bpe"):
            raise UserError(
                f"--max_vocab is for word and bpe, not for --tokenizer={self.tokenizer}. Leave it"
                " out."
            )
        if self.max_vocab and self.tokenizer == "bpe" and self.max_vocab < _SMALLEST_BPE:
            raise UserError(
                f"--max_vocab must be at least {_SMALLEST_BPE} for bpe, which has a token for each"
                " byte."
            )

    def _require_no_custom_flags(self) -> None:
        names = ("min_count", "max_vocab", "add_words", *READING_FLAGS)
        given = [name for name in names if getattr(self, name)]
        if self.tokenizer != self.rules.kind:
            given.append("tokenizer")
        if given:
            raise UserError(
                f"The tokens of {self.dataset} are fixed. Flags such as --{given[0]} need"
                " --dataset=custom, and a folder that was not prepared as another data set."
            )
