"""Turns generated tokens into text as they come, and decides where a sample ends."""

import re
from collections.abc import Sequence

import numpy as np

from ..config.inference_options import GenerateConfig
from ..tokenization.detokenize import Decoder
from ..vocabulary import Vocabulary
from .text_model import Prefix

_LONGEST_LINE = 1024  # So many of a prompt's last tokens can affect the spacing after it.


class Sample:
    """One continuation of a prompt. `tokens` counts its tokens so far.

    `ended` is empty while it goes on, and then says why it ended: max_tokens, stop, line_end,
    document_end or no_token_left. A last character that is left unfinished is dropped.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Prefix, config: GenerateConfig) -> None:
        self.tokens = 0
        self.ended = ""
        self._max_tokens = config.max_tokens
        self._final_tokens = {vocabulary.document_end_id: "document_end"}
        if config.stop_at_line_end:
            self._final_tokens[vocabulary.eos_id] = "line_end"

        self._decoder = _decoder_after(vocabulary, prompt)
        has_space_after_word = vocabulary.kind == "word" and prompt.tail[-1:].isspace()
        self._prompt_has_first_space = bool(prompt.pending_space) or has_space_after_word
        stop_finder = _StopIds if vocabulary.holds_ids else _StopStrings
        self._stop_strings = stop_finder(config.stop)
        self._new_text: list[str] = []

    def add(self, token: int) -> None:
        """Adds the next token, which may end the sample."""
        self.tokens += 1
        text = self._decoder.push(token)
        if text and self._prompt_has_first_space:
            text = text.removeprefix(" ")
            self._prompt_has_first_space = False

        certain_text, has_stopped = self._stop_strings.push(text)
        self._new_text.append(certain_text)
        if has_stopped:
            self.ended = "stop"
        elif token in self._final_tokens:
            self.end(self._final_tokens[token])
        elif self.tokens == self._max_tokens:
            self.end("max_tokens")

    def end(self, reason: str) -> None:
        """Ends the sample without a stop string, so the text that was held back is part of it."""
        self.ended = reason
        self._new_text.append(self._stop_strings.held_text)

    def take_text(self) -> str:
        """Returns the text that has become certain since the last call."""
        text = "".join(self._new_text)
        self._new_text.clear()
        return text


def _decoder_after(vocabulary: Vocabulary, prompt: Prefix) -> Decoder:
    """Returns a decoder that has seen the prompt's last line, so that it spaces words to follow."""
    ids = prompt.text_ids[-_LONGEST_LINE:]
    line_ends = np.flatnonzero(ids == vocabulary.eos_id)
    if len(line_ends):  # Start one token early, because a line end is two tokens in lm1b.
        ids = ids[max(0, line_ends[-1] - 1) :]
    decoder = vocabulary.decoder()
    for id in ids.tolist():
        decoder.push(id)
    return decoder


class _StopStrings:
    """Watches a growing text for stop strings, and holds back an end that may grow into one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held_text = ""

    def push(self, new_text: str) -> tuple[str, bool]:
        """Returns the text that is now certain, and whether a stop string follows it."""
        if not self._stops:
            return new_text, False
        text = self.held_text + new_text
        starts = self._possible_starts(text)
        for start in starts:
            if self._starts_with_a_stop(text[start:]):
                return text[:start], True
        certain = next((at for at in starts if self._may_become_a_stop(text[at:])), len(text))
        self.held_text = text[certain:]
        return text[:certain], False

    def _possible_starts(self, text: str) -> Sequence[int]:
        return range(len(text))

    def _starts_with_a_stop(self, text: str) -> bool:
        return any(text.startswith(stop) for stop in self._stops)

    def _may_become_a_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)


class _StopIds(_StopStrings):
    """For a text of token ids. It compares whole numbers, so that 12 does not stop at 112."""

    def __init__(self, stops: Sequence[str]) -> None:
        super().__init__([_each_id_closed(stop) for stop in stops])

    def _possible_starts(self, text: str) -> Sequence[int]:
        return [number.start() for number in re.finditer(r" ?\d+", text)]

    def _starts_with_a_stop(self, text: str) -> bool:
        return super()._starts_with_a_stop(_each_id_closed(text))

    def _may_become_a_stop(self, text: str) -> bool:
        return super()._may_become_a_stop(_each_id_closed(text))


def _each_id_closed(text: str) -> str:
    return "".join(f"{id} " for id in text.split())
