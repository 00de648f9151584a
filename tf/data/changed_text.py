"""What a model's command does when the corpus is not the text that the model's ids were made from.

A model must never be scored on text that it has learnt. So `eval` keeps to the ids that the model
knew, and a run that resumes trains on the new text but holds out exactly what it did before.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from ..compat import corpus_splits
from ..config.corpus_options import SPLITS
from ..system.console import log
from ..system.errors import UserError
from ..tokenization.special_tokens import UNKNOWN
from ..vocabulary import Vocabulary
from .copies import Respell
from .corpus_files import CorpusFiles, MissingText, TextDigests
from .id_settings import IdSettings
from .model_text import ModelText
from .overlap import MAX_OVERLAP
from .prepared_ids import PreparedIds, Speller
from .read_corpus import CorpusText
from .request import CorpusRequest, Purpose
from .splits import EarlierHeldOut, another_corpus

# At another path, a text is the run's corpus only if it has nearly all of the held-out text.
_REMAINING_IN_A_MOVED_CORPUS = 0.9


class IdsToMake(NamedTuple):
    """Ids that have to be found in the store, or else made."""

    files: CorpusFiles
    settings: IdSettings
    earlier: PreparedIds | None = None  # The ids whose held-out splits are kept.
    must_match_record: bool = False  # They are to replace the model's own ids, which are gone.


def choose_ids(
    request: CorpusRequest, files: CorpusFiles, digests: TextDigests
) -> PreparedIds | IdsToMake:
    """Returns the model's own ids if the command is to use those, or else what it needs made."""
    model = request.model
    fresh = IdsToMake(files, request.settings)
    if model is None:
        return fresh
    if model.ids and model.ids.text.parts == digests.parts and reads_as_model_did(request):
        return model.ids
    if request.purpose is Purpose.FINE_TUNE:
        return fresh
    if request.resumes:
        return _for_resume(request, model, fresh, digests)
    return _for_evaluation(model, fresh, digests)


def reads_as_model_did(request: CorpusRequest) -> bool:
    ids = request.model and request.model.ids
    return bool(
        ids and ids.settings.reads_like(request.settings) and not request.settings.add_words
    )


def _for_evaluation(
    model: ModelText, fresh: IdsToMake, digests: TextDigests
) -> PreparedIds | IdsToMake:
    if not (fresh.settings.is_custom and model.is_this_corpus):
        return fresh
    if model.ids is None:
        return _remade(model, fresh)
    if _has_same_named_train(model.ids, fresh.files, digests):
        return fresh
    if not model.ids.settings.reads_like(fresh.settings):
        raise UserError(
            "The model's splits were read with other flags. Leave the flags for reading a corpus"
            " out, or score a text of your choice with --input."
        )
    log.info(
        f"{fresh.files.path} has changed since training, so the model's stored splits are used"
    )
    return model.ids


def _for_resume(
    request: CorpusRequest, model: ModelText, fresh: IdsToMake, digests: TextDigests
) -> IdsToMake:
    if not model.is_this_corpus:
        knows_its_corpus = "path" in model.record and "text" in model.record
        if knows_its_corpus and not request.config.vocabulary:
            return _on_a_moved_corpus(model, fresh)
        is_doubtful = corpus_splits.cannot_identify_its_text(model.record)
        return _remade(model, fresh) if is_doubtful and fresh.files.splits_to_draw else fresh
    if not fresh.settings.is_custom:
        return fresh
    if model.ids:
        return _with_same_held_out(model.ids, fresh, digests)
    had_these_splits = fresh.files.parts.keys() <= set(model.record.get("parts", SPLITS))
    if had_these_splits and not fresh.files.splits_to_draw:
        has_changed = digests.whole != model.record.get("text")
        return _growing(fresh) if has_changed else fresh
    return _remade(model, fresh)


def _on_a_moved_corpus(model: ModelText, fresh: IdsToMake) -> IdsToMake:
    """The text is elsewhere and has changed. Splitting it will show whether it is the same."""
    earlier = model.ids_anywhere
    if not (earlier and earlier.drawn_splits and fresh.settings.is_custom):
        raise another_corpus(fresh.files.path)
    return _with_same_held_out(earlier, fresh, None)


def _with_same_held_out(
    earlier: PreparedIds, fresh: IdsToMake, digests: TextDigests | None
) -> IdsToMake:
    """The run keeps its held-out splits. It gains one only if it cannot have learnt that text."""
    files = fresh.files
    for split in _held_out_splits(earlier):
        digest = earlier.text.parts.get(split)
        if digests and digest and digest != digests.parts.get(split):
            log.info(
                f"The {split} files have changed, but this run keeps the {split} split that it"
                " started with. `eval --input` scores any other text."
            )
    if not (digests and _has_same_named_train(earlier, files, digests)):
        new_splits = [s for s in ("valid", "test") if s in files.parts and s not in earlier.parts]
        for split in new_splits:
            log.info(
                f"{files.describe(split)} is not used, because this run may have learnt it and"
                " keeps its own held-out text. `eval --input` scores such a file."
            )
        parts = {part: found for part, found in files.parts.items() if part not in new_splits}
        files = dataclasses.replace(files, parts=parts)
    plan = _growing(fresh._replace(files=files))
    return plan._replace(
        settings=dataclasses.replace(plan.settings, held_out=earlier.key), earlier=earlier
    )


def _held_out_splits(ids: PreparedIds) -> list[str]:
    return [split for split in ids.splits if split != "train"]


def _has_same_named_train(ids: PreparedIds, files: CorpusFiles, digests: TextDigests) -> bool:
    """Returns whether the model has learnt exactly the training files, which are as they were."""
    if ids.drawn_splits or files.splits_to_draw or files.has_files_without_split_name:
        return False
    return digests.parts["train"] == ids.text.parts.get("train")


def _growing(plan: IdsToMake) -> IdsToMake:
    return plan._replace(settings=dataclasses.replace(plan.settings, grows=True))


def _remade(model: ModelText, fresh: IdsToMake) -> IdsToMake:
    held_out = corpus_splits.rule_for_remaking(model.record)
    settings = dataclasses.replace(fresh.settings, held_out=held_out)
    return fresh._replace(settings=settings, must_match_record=True)


def ids_without_text(request: CorpusRequest, missing: MissingText) -> PreparedIds | None:
    """Returns stored ids for a corpus whose text is gone, or None if it has only records."""
    store = request.store
    model = request.model
    ids = model.ids if model else None
    for held_out in (None, *corpus_splits.RELEASED_RULES):
        ids = ids or store.find(dataclasses.replace(request.settings, held_out=held_out), None)
    if ids:
        log.info(f"Using the ids that were prepared before. {missing}")
        return ids
    needs_text = request.purpose is Purpose.PREPARE or (request.vocabulary and not model)
    if needs_text or store.all_ids or not (store.own_info or store.given_info):
        raise missing
    if model and model.vocabulary.renumbered:
        raise UserError(
            "The model's words got new ids when it was shared, and the records in"
            f" {store.text_path} have the old ones. Put the text beside them, or use the original"
            " model."
        )
    return None


def require_models_own(ids: PreparedIds, request: CorpusRequest) -> None:
    """Refuses ids that were made again, unless they are those that the model was trained on."""
    if request.model and not request.model.was_trained_on(ids):
        way_out = "name a file with --input"
        if request.resumes:
            way_out = "start a new run with --warm_start_path"
        raise UserError(
            "The model's splits are unknown, because its ids are gone from"
            f" {request.store.text_path} and the text there gives other ids. Restore the text and"
            f" its txl-prepared folder, or {way_out}."
        )


def held_out_of(earlier: PreparedIds, model: ModelText, corpus: CorpusText) -> EarlierHeldOut:
    """Returns what splitting `corpus` needs to know of a run's `earlier` ids."""
    splits = _held_out_splits(earlier)
    if not model.is_this_corpus:
        min_remaining = _REMAINING_IN_A_MOVED_CORPUS
    elif all(split in corpus.files.parts for split in splits):
        min_remaining = 0  # The user has named these splits, and may replace their files.
    else:
        min_remaining = MAX_OVERLAP
    return EarlierHeldOut(
        text=earlier.decoded_text,
        splits=splits,
        byte_count=sum(earlier.approximate_bytes(split) for split in splits),
        respell=_as_the_model_reads(earlier.vocabulary, corpus.holds_ids),
        min_remaining=min_remaining,
    )


def _as_the_model_reads(vocabulary: Vocabulary, text_is_ids: bool) -> Respell | None:
    """Returns what tokenizing and decoding make of a text, or None if they leave it as it is."""
    is_exact = vocabulary.token_bytes() is not None and not text_is_ids
    if is_exact or vocabulary.holds_ids:
        return None
    speller = Speller(vocabulary)

    def respell(text: str) -> str:
        if text_is_ids:
            ids = np.array(text.split(), np.int64)
            ids[ids >= len(vocabulary)] = UNKNOWN  # Tokenizing will refuse these.
        else:
            ids = vocabulary.lookup(text)
        return speller.spell(vocabulary.resolve(ids)).decode(errors="replace")

    return respell
