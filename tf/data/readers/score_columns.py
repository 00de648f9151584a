"""How to recognize a table that `score --output` wrote, so that it reads as its input did."""

import re
from collections.abc import Iterable

# If the input had a column of the same name, the new one ends in a number.
_SCORE_COLUMN = re.compile(
    r"(log_prob|surprisal|perplexity|bits_per_byte|per_token|pieces|per_word|entropy)"
    r"(_\d+)?(\..*)?"
)
_NUMBER = r"[-+][.,]?\d[\d.,]*([eE][-+]?\d+)?%?\s*\Z"
_FORMULA = re.compile(rf"'*(?!{_NUMBER})([\t\r]|\s*[-+=@])")


def is_score_column(name: str) -> bool:
    return bool(_SCORE_COLUMN.fullmatch(name))


def has_score_columns(names: Iterable[str]) -> bool:
    return sum(map(is_score_column, names)) > 1


def guard_formula(cell: str) -> str:
    """Puts an apostrophe before a cell that a spreadsheet would compute, such as `=1+1`."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unguard_formula(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
