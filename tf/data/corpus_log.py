"""The lines that `prepare`, `train` and `eval` log about their corpus."""

from collections.abc import Mapping
from typing import Any

from ..system.console import log
from .overlap import MAX_OVERLAP
from .prepared_ids import PreparedIds
from .summary import CorpusSummary, percent


def log_ids(ids: PreparedIds, *, in_detail: bool) -> None:
    """Logs what a command has found. A user's own text gets exact counts only `in_detail`."""
    if ids.summary:
        _log_summary(ids, ids.summary)
    if in_detail or not ids.summary:
        log_token_counts(ids)


def _log_summary(ids: PreparedIds, summary: CorpusSummary) -> None:
    """Logs three lines on a user's own text: what was read, the splits, and a sample."""
    log.info(summary.line())
    sizes = []
    for split, info in ids.splits.items():
        details = [summary.split_files[split]] if split in summary.split_files else []
        if info.unknown:
            details.append(f"{percent(_unknown_fraction(ids, split))} unknown")
        if split in ids.overlap:
            details.append(f"{percent(ids.overlap[split])} overlap")
        sizes.append(f"{split} {info.tokens:,}" + (f" ({', '.join(details)})" if details else ""))
    log.info(f"Tokens: {', '.join(sizes)}.")
    log.info(f"A sample of the corpus: {summary.sample!r}")
    for warning in summary.warnings:
        log.warning(warning)
    if ids.overlap.get("valid", 0) >= MAX_OVERLAP:
        log.warning(overlap_sentence({"overlap": ids.overlap}, "valid"))


def log_token_counts(ids: PreparedIds) -> None:
    """Logs the size of the vocabulary, and each split's tokens and unknown tokens."""
    vocabulary = ids.vocabulary
    log.info(f"Vocabulary: {ids.vocab_size} tokens ({ids.settings.dataset}, {vocabulary.kind})")
    for split, info in ids.splits.items():
        fraction = _unknown_fraction(ids, split)
        line = f"{split}: {info.tokens} tokens, {info.unknown} unknown ({fraction:.2%})"
        if info.unknown:
            line += ", left out" if vocabulary.unk_id is None else ", read as <unk>"
        log.info(line)


def log_parent_overlap(overlap: dict[str, float]) -> None:
    sentence = overlap_sentence({"parent_overlap": overlap}, "valid")
    if overlap["valid"] >= MAX_OVERLAP:
        log.warning(sentence)
    else:
        log.info(sentence)


def recorded_overlap(record: Mapping[str, Any], key: str) -> dict[str, float]:
    """Returns `overlap` or `parent_overlap` from a model's record of its corpus, by split."""
    recorded = record.get(key)
    pairs = recorded.items() if isinstance(recorded, dict) else ()
    return {split: value for split, value in pairs if isinstance(value, float) and 0 <= value <= 1}


def overlap_sentence(record: Mapping[str, Any], split: str) -> str:
    """Returns a sentence to show beside a split's score, or "" if no overlap was measured.

    `record` is what `Corpus.settings` returns, which a model stores.
    """
    texts = {"overlap": "the training text", "parent_overlap": "the parent model's training text"}
    by_text = {text: recorded_overlap(record, key) for key, text in texts.items()}
    measured = {text: overlap[split] for text, overlap in by_text.items() if split in overlap}
    if not measured:
        return ""
    parts = [f"{percent(fraction)} also occurs in {text}" for text, fraction in measured.items()]
    sentence = f"Of the {split} split, {', and '.join(parts)}."
    if max(measured.values()) >= MAX_OVERLAP:
        sentence += " So its score is better than the score of new text would be."
    return sentence


def _unknown_fraction(ids: PreparedIds, split: str) -> float:
    info = ids.splits[split]
    were_left_out = ids.vocabulary.unk_id is None
    return info.unknown / (info.tokens + info.unknown if were_left_out else info.tokens)
