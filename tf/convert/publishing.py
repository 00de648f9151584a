"""Decides what `share` and `export` reveal about a model and its training text.

The published description is built from lists of what is allowed, and not by deleting what is
private. So a setting that is added later cannot leak a path, a file pattern or a column's name.
"""

from collections.abc import Mapping
from typing import Any

from ..checkpoints.description import Description
from ..checkpoints.saved_checkpoint import SavedCheckpoint
from ..config.command_settings import RunSettings
from ..config.model_options import ContextConfig
from ..vocabulary import Vocabulary
from .new_model import NewModel
from .renumbering import with_public_ids

# With these fields of its corpus record, a published model still recognizes its own corpus, and
# so is never scored on its training text by mistake.
_PUBLIC_CORPUS_FIELDS = (
    # How the text was read. Each is a number, a switch, or a name from a fixed list.
    "dataset",
    "encoding",
    "plain_text",
    "documents",
    "tokenizer",
    "min_count",
    "max_vocab",
    "add_words",
    "grows",
    "adds_document_end",
    "counted_here",
    "parts",
    # Digests.
    "vocabulary",
    "text",
    "train_ids",
    "held_out",
    # The fractions of the held-out text that also occur in the training text.
    "overlap",
    "parent_overlap",
)


def published_model(
    saved: SavedCheckpoint,
    vocabulary: Vocabulary | None,
    context: ContextConfig,
    fitted: Mapping[str, Any],
) -> NewModel:
    """Returns the model as other people get it. `fitted` has the continuous cache's values."""
    weights = saved.checkpoint.source()
    fingerprint = saved.description.vocabulary
    if vocabulary:
        vocabulary, weights = with_public_ids(saved, vocabulary)
        fingerprint = vocabulary.fingerprint

    private = saved.description
    record = private.corpus.get("settings", {})
    description = Description(
        model=private.model,
        context=context,
        vocabulary=fingerprint,
        training={name: value for name, value in private.training.items() if _is_public(name)},
        corpus={
            "settings": {name: record[name] for name in _PUBLIC_CORPUS_FIELDS if name in record},
            "train_tokens": private.corpus.get("train_tokens", 0),
        },
        fitted=dict(fitted),
        changed_at=private.changed_at,  # Names of flags, with steps.
        score=saved.score(),
    )
    return NewModel(description, vocabulary, weights, saved.checkpoint.step)


def _is_public(flag_name: str) -> bool:
    """Allows a flag of training if it cannot hold free text, and does not describe the machine."""
    flag = RunSettings.flags()[flag_name]
    has_no_free_text = flag.kind in (bool, int, float) or bool(flag.choices)
    return has_no_free_text and flag.recorded != "for_resume_but_not_portable"
