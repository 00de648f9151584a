"""The word cache is only an optimization."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from transformer_xl.tokenization import word_cache


@given(st.lists(st.text("ab\0é語😀 \t\r\x1c\x85\xa0\u3000", max_size=60), max_size=6))
def test_the_word_cache_agrees_with_a_dictionary(texts):
    texts += [" ".join(c * n for n in range(1, 20) for c in "a\0")] * 2
    numbers = {}
    expected = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(word_cache, "_SLOT_BITS", 3)  # Words must fight over slots.
        cache = word_cache.WordCache(lambda word: numbers.setdefault(word, len(numbers)))
        for piece in texts:
            slow = [expected.setdefault(word, len(expected)) for word in piece.split()]
            assert cache.numbers(piece).tolist() == slow
