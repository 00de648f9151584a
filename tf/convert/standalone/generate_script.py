"""Continues a prompt with the Transformer-XL in this folder.

    pip install -r requirements.txt
    python generate.py --prompt="Once"

At temperature 0 it prints the same text as `transformer-xl generate`. Everything that depends on
the model is data: onnx.json has its shapes, and text_rules.json the rules of its tokens.
"""

import argparse
import codecs
import errno
import io
import json
import math
import os
import re
import runpy
import sys
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

try:
    import numpy as np
    import onnxruntime
except ImportError as error:
    sys.exit(f"Error: {error}. Run: pip install -r requirements.txt")

FOLDER = Path(__file__).parent
UNKNOWN = -1  # The id of a token that the vocabulary lacks.


class Network:
    """Runs the ONNX graphs on one text, and keeps that text's KV cache.

    Token t has slot t mod `slots` of the cache. Slots are added as the text grows, and the graph
    takes the missing ones for the zeros that a text starts on.
    """

    def __init__(self, shapes: SimpleNamespace) -> None:
        self._shapes = shapes
        self._read = _load_graph("read")
        self._clusters = [_load_graph(f"cluster_{i}") for i in range(len(shapes.cutoffs) - 1)]
        distances = np.arange(shapes.farthest + 1, dtype=np.int32)
        positions = _load_graph("positions").run(None, {"distances": distances})
        self._positions = {f"positions.{layer}": array for layer, array in enumerate(positions)}

        layers = range(shapes.n_layer)
        self._cache_names = [f"{kind}.{layer}" for layer in layers for kind in ("keys", "values")]
        empty_shape = (len(self._cache_names), shapes.n_head, 1, 0, shapes.d_head)
        self._cache = np.zeros(empty_shape, np.float32)
        self._recent_ids = np.full(shapes.ids_before, -1, np.int32)
        self._tokens_read = 0

    def prefill(self, ids: list[int]) -> None:
        """Reads any number of ids into the cache."""
        length = self._shapes.segment_length
        for start in range(0, len(ids), length):
            self._read_segment(ids[start : start + length])

    def next_log_probs(self, id: int) -> np.ndarray:
        """Reads one id. Returns the log-probability of each id to come next."""
        inputs = {"hidden": self._read_segment([id])}
        head, *tails = (graph.run(None, inputs)[0][0].astype(float) for graph in self._clusters)
        # The adaptive softmax's head has the frequent tokens, and then one entry for each tail.
        frequent, of_tails = np.split(head, [self._shapes.cutoffs[1]])
        return np.concatenate([frequent, *map(np.add, of_tails, tails)])

    def _read_segment(self, ids: list[int]) -> np.ndarray:
        """Reads some ids. Returns the softmax's input for each of them."""
        with_recent_ids = np.concatenate([self._recent_ids, ids], dtype=np.int32)
        inputs = {"ids": with_recent_ids[None], "distances": self._distances(len(ids))}
        inputs.update(self._positions)
        inputs.update(zip(self._cache_names, self._cache, strict=True))
        output_names = ["hidden", *(f"new_{name}" for name in self._cache_names)]
        hidden, *keys_and_values = self._read.run(output_names, inputs)
        self._remember(np.stack(keys_and_values))
        self._recent_ids = with_recent_ids[len(ids) :]
        return hidden

    def _distances(self, length: int) -> np.ndarray:
        """Returns how far each key lies before each new token. A negative distance hides a key."""
        slots = self._shapes.slots
        stored_slots = self._cache.shape[3]
        ages = (self._tokens_read - 1 - np.arange(slots)) % max(slots, 1) + 1
        queries = np.arange(length)
        key_ages = np.concatenate([ages[:stored_slots], -queries, ages[stored_slots:]])
        distances = queries[:, None] + key_ages
        return np.where(distances <= slots, distances, -1).astype(np.int32)

    def _remember(self, keys_and_values: np.ndarray) -> None:
        slots = self._shapes.slots
        length = keys_and_values.shape[3]
        self._tokens_read += length
        stored_slots = self._cache.shape[3]
        if stored_slots < min(self._tokens_read, slots):
            added_slots = min(max(self._tokens_read, 2 * stored_slots), slots) - stored_slots
            self._cache = np.pad(self._cache, [(0, 0), (0, 0), (0, 0), (0, added_slots), (0, 0)])
        for age in range(1, min(length, slots) + 1):
            self._cache[:, :, :, (self._tokens_read - age) % slots] = keys_and_values[:, :, :, -age]


def _load_graph(name: str) -> Any:
    options = onnxruntime.SessionOptions()
    # Each graph has its own threads, which must not spin while another graph runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(FOLDER / f"{name}.onnx", options, ["CPUExecutionProvider"])


class Encoder:
    """Turns text into ids, in the way that the model's training text was tokenized."""

    def __init__(self, rules: SimpleNamespace) -> None:
        self._rules = rules
        self._ids = {token: id for id, token in enumerate(rules.tokens)}
        self._subwords = _load_subwords() if rules.kind == "bpe" else None
        if rules.splits_punctuation:
            # An import would not find this file if the script is a symbolic link.
            self._split_words = runpy.run_path(str(FOLDER / "wikitext.py"))["split_words"]

    def encode(self, text: str) -> list[int]:
        """Returns the ids of `text`, and warns of any tokens that the vocabulary lacks."""
        rules = self._rules
        found = self._look_up_in_normal_form(text)
        if UNKNOWN in found and rules.holds_ids:
            sys.exit("Error: the prompt must be this model's token ids, with spaces between them.")
        if UNKNOWN in found:
            warning = f"The vocabulary lacks {found.count(UNKNOWN)} of the prompt's tokens."
            print(f"Warning: {warning}", file=sys.stderr)

        ids = []
        for id in found:
            ids.append(rules.unk_id if id == UNKNOWN else id)
            if id == rules.eos_id and rules.lines_are_documents:
                ids.append(rules.document_end_id)
        return [id for id in ids if id is not None]

    def _look_up_in_normal_form(self, text: str) -> list[int]:
        """Spells accents as the corpus did, or else in the way that has fewer unknown tokens."""
        if self._rules.normal_form:
            return self._look_up(unicodedata.normalize(self._rules.normal_form, text))
        as_typed = self._look_up(text)
        if UNKNOWN not in as_typed:
            return as_typed
        composed = self._look_up(unicodedata.normalize("NFC", text))
        return min(composed, as_typed, key=lambda ids: ids.count(UNKNOWN))

    def _look_up(self, text: str) -> list[int]:
        if self._rules.lower_case:
            text = text.lower()
        for pattern, replacement in self._rules.replacements:
            text = re.sub(pattern, replacement, text)
        if self._subwords is None:
            return [self._ids.get(token, UNKNOWN) for token in self._split(text)]
        ids = []
        for line in re.findall(r"[^\n]*\n|[^\n]+", text):
            ids += self._subwords.encode(line, add_special_tokens=False).ids
        return [UNKNOWN if id == self._rules.unk_id else id for id in ids]

    def _split(self, text: str) -> list[str]:
        rules = self._rules
        if rules.kind == "char":
            return list(text)
        if rules.kind == "byte":
            return [str(byte) for byte in text.encode()]
        if not rules.splits_punctuation:
            return text.split()
        tokens_by_word = self._split_words(text.split(), self._ids, mark_joins=rules.marks_joins)
        return [token for tokens in tokens_by_word for token in tokens]


def _load_subwords() -> Any:
    try:
        import tokenizers
    except ImportError as error:
        sys.exit(f"Error: {error}. Run: pip install -r requirements.txt")
    if not hasattr(tokenizers.Tokenizer, "encode"):
        sys.exit("Error: this needs tokenizers below 1.0. Run: pip install -r requirements.txt")
    tokenizer = tokenizers.Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    return tokenizer


class Decoder:
    """Turns ids into text, one at a time. It holds a character back until its last byte comes."""

    def __init__(self, rules: SimpleNamespace) -> None:
        self._rules = rules
        self._joins_next_ids = set(rules.joins_next_ids)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._is_joined = rules.starts_joined  # No space may come before the next token.
        self._in_quotes = False
        self._closed_a_line = False

    @property
    def unfinished(self) -> bytes:
        """The bytes that are held back."""
        return self._utf8.getstate()[0]

    def push(self, id: int) -> str:
        """Returns the text that `id` completes."""
        spelling = self._spelling(id)
        data = spelling.encode() if isinstance(spelling, str) else bytes(spelling)
        return self._utf8.decode(data)

    def _spelling(self, id: int) -> str | list[int]:
        """Returns a token's text as it is spaced here, or its bytes if they are no whole text."""
        rules = self._rules
        is_joined = self._is_joined
        closed_a_line = self._closed_a_line
        self._is_joined = id in self._joins_next_ids
        self._closed_a_line = False

        if id == rules.eos_id:
            self._in_quotes = False
            if closed_a_line and rules.paired_line_ends:
                return ""  # This one opens the next line.
            self._closed_a_line = True
        elif id == rules.quote_id:
            if self._in_quotes:  # A closing quote joins the word before it, and not the next one.
                is_joined = True
                self._is_joined = False
            self._in_quotes = not self._in_quotes

        spelling = rules.spellings[id]
        if is_joined and isinstance(spelling, str):
            return rules.joined_spellings.get(str(id), spelling.removeprefix(" "))
        return spelling


def generate(network: Network, rules: SimpleNamespace, flags: argparse.Namespace) -> Iterator[str]:
    """Yields the text that follows the prompt, a token at a time."""
    # A subword includes the space before it. So a last space is left for the first new token.
    owes_a_space = flags.prompt.endswith(" ") and bool(rules.space_ids)
    prompt_ids = Encoder(rules).encode(flags.prompt[:-1] if owes_a_space else flags.prompt)
    decoder = Decoder(rules)
    for id in prompt_ids:
        decoder.push(id)
    has_its_space = owes_a_space or (rules.kind == "word" and flags.prompt[-1:].isspace())

    earlier_ids = rules.start_ids + prompt_ids
    id = earlier_ids.pop()
    network.prefill(earlier_ids)

    random = np.random.default_rng(flags.seed)
    for _ in range(flags.max_tokens):
        allowed = allowed_ids(rules, id, decoder.unfinished, owes_a_space)
        if not allowed.size:
            return
        log_probs = network.next_log_probs(id)[allowed]
        id = int(allowed[sample(log_probs, flags.temperature, flags.top_p, random)])
        if id == rules.document_end_id:
            return
        owes_a_space = False
        text = decoder.push(id)
        if text:
            yield text.removeprefix(" ") if has_its_space else text
            has_its_space = False


def allowed_ids(
    rules: SimpleNamespace, previous_id: int, unfinished: bytes, needs_space: bool
) -> np.ndarray:
    """Returns the ids that may come next: those that write valid text, as the corpus has it."""
    if unfinished:
        return np.array(rules.continuation_ids.get(f"{unfinished[0]},{len(unfinished)}", []))
    is_allowed = np.full(len(rules.spellings), not needs_space)
    if needs_space:
        is_allowed[rules.space_ids] = True
    is_allowed[rules.banned_ids] = False
    if previous_id == rules.document_end_id:  # No document is empty.
        is_allowed[previous_id] = False
    return np.flatnonzero(is_allowed)


def sample(
    log_probs: np.ndarray, temperature: float, top_p: float, random: np.random.Generator
) -> int:
    """Draws an index into `log_probs`, from the likeliest ones that together hold `top_p`."""
    if temperature == 0:
        return int(log_probs.argmax())
    with np.errstate(over="ignore"):  # Near temperature 0, most weights rightly fall to 0.
        weights = np.exp((log_probs - log_probs.max()) / temperature)
    if top_p < 1:
        descending = np.sort(weights)[::-1]
        cumulative = descending.cumsum()
        weights[weights < descending[cumulative.searchsorted(top_p * cumulative[-1])]] = 0
    return int(random.choice(len(weights), p=weights / weights.sum()))


def parse_flags() -> argparse.Namespace:
    """Returns the command line's flags, or exits if one is out of range."""
    parser = argparse.ArgumentParser(description="Continues a prompt with this folder's model.")
    add = parser.add_argument
    add("--prompt", default="", help="the text to continue")
    add("--max_tokens", type=int, default=100, help="the most tokens to write (default: 100)")
    add("--temperature", type=float, default=1.0, help="0 takes the likeliest token (default: 1)")
    add("--top_p", type=float, default=1.0, help="draw from this much probability (default: 1)")
    add("--seed", type=int, help="makes the text repeatable")
    flags = parser.parse_args()
    if flags.max_tokens < 1:
        parser.error("--max_tokens must be at least 1.")
    if not 0 <= flags.temperature < math.inf:
        parser.error("--temperature must be a number from 0 up.")
    if not 0 < flags.top_p <= 1:
        parser.error("--top_p must be above 0 and at most 1.")
    if flags.seed is not None and flags.seed < 0:
        parser.error("--seed must be at least 0.")
    return flags


def read_folder() -> tuple[SimpleNamespace, SimpleNamespace]:
    """Returns the shapes and the text rules. ONNX Runtime itself would not notice damage."""
    shapes = SimpleNamespace(**json.loads((FOLDER / "onnx.json").read_bytes()))
    rules = SimpleNamespace(**json.loads((FOLDER / "text_rules.json").read_bytes()))
    for name, expected_checksum in shapes.crc32.items():
        checksum = 0
        with (FOLDER / name).open("rb") as file:
            for block in iter(lambda: file.read(2**20), b""):
                checksum = zlib.crc32(block, checksum)
        if checksum != expected_checksum:
            raise ValueError(f"{name} is damaged")
    return shapes, rules


def main() -> None:
    """Prints the prompt, and then its continuation as it is written."""
    flags = parse_flags()
    try:
        shapes, rules = read_folder()
    except (OSError, ValueError) as error:
        sys.exit(f"Error: {error}. Copy the whole folder again.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace", newline="\n")

    pieces = generate(Network(shapes), rules, flags)
    first_piece = next(pieces, "")  # Any warning about the prompt comes before the text.
    last_text = flags.prompt + first_piece
    print(last_text, end="", flush=True)
    for piece in pieces:
        print(piece, end="", flush=True)
        last_text = piece or last_text
    if not last_text.endswith("\n"):
        print(flush=True)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Drops unwritten text.
        # It is no failure if a reader such as `head` has closed the pipe. Windows says EINVAL.
        if error.errno not in (errno.EPIPE, errno.EINVAL):
            sys.exit(f"Error: {error}.")
