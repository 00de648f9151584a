"""The `generate` command: continues prompts with a trained model."""

import io
import itertools
import json
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from ..config.corpus_options import CorpusConfig
from ..config.inference_options import GenerateConfig, PromptConfig
from ..config.model_options import DeviceConfig
from ..config.score_file_options import InputConfig
from ..data.scored_input import InputOptions, InputRow, open_scored_input
from ..inference import generation
from ..inference.text_model import Prefix, TextModel
from ..system.console import log
from ..system.errors import UserError
from ..tokenization.token_ids import require_known_ids, text_as_ids
from .model_flags import ModelSettings, load_model

MAX_PROMPT_LENGTH = 2**24  # Characters.

_MAX_WAITING_TOKENS = 2**22  # Of the samples that wait for their turn to be printed.
# Some readers of JSON Lines take these characters for line ends, so they are escaped.
_LINE_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class GenerateSettings(ModelSettings):
    prompt: PromptConfig
    generate: GenerateConfig
    input: InputConfig
    device: DeviceConfig


def generate(settings: GenerateSettings) -> None:
    """Prints the samples for --prompt, for --prompt_file, or for each line of standard input."""
    config = settings.prompt
    prompts = _prompts(config, settings.input)  # A bad file is refused before the model loads.
    model = load_model(settings)
    conversation = Prefix(model, keeps_cache=True) if config.remember else None
    for prompt in prompts:
        if model.vocabulary.holds_ids:
            require_known_ids(prompt, model.vocabulary.ids, "The prompt")
        if config.prompt_file:
            prompt = model.vocabulary.with_own_line_ends(prompt)
        prefix = conversation or Prefix(model)
        prefix.add_prompt(prompt)
        _print_samples(model, prompt, prefix, settings)


# Reading prompts.


def _prompts(config: PromptConfig, reading: InputConfig) -> Iterable[str]:
    if config.interactive:
        return _typed_prompts(reading)
    if config.prompt_file:
        return [_prompt_in_file(config.prompt_file, reading)]
    if reading != InputConfig():
        raise UserError(
            "--encoding, --text_field and --plain_text say how to read a file. Give"
            " --prompt_file, or leave them out."
        )
    return [config.prompt]


def _rows_of(name: str, reading: InputConfig) -> Iterator[InputRow]:
    """A prompt is read as it stands, unless it is JSON Lines or a flag names its column."""
    is_table = bool(reading.text_field) or ".jsonl" in name.lower()
    config = CorpusConfig(
        encoding=reading.encoding,
        text_field=reading.text_field,
        plain_text=reading.plain_text or not is_table,
        document_separator="",
    )
    options = InputOptions(allows_folder=False, limit=MAX_PROMPT_LENGTH)
    with open_scored_input(name, config, options) as scored_input:
        yield from scored_input.rows()


def _typed_prompts(reading: InputConfig) -> Iterator[str]:
    invitation = "> " if sys.stdin.isatty() else ""
    print(invitation, end="", file=sys.stderr, flush=True)
    for row in _rows_of("-", reading):
        yield row.text or ""
        print(invitation, end="", file=sys.stderr, flush=True)


def _prompt_in_file(name: str, reading: InputConfig) -> str:
    """Returns all of a file as one prompt, without its last line end."""
    prompt = io.StringIO(newline="")
    line_end = ""
    for row in _rows_of(name, reading):
        prompt.write(line_end + (row.text or ""))
        line_end = row.line_end or "\n"
        if prompt.tell() > MAX_PROMPT_LENGTH:
            raise UserError(
                f"{name} has more than {MAX_PROMPT_LENGTH:,} characters, which is the limit for a"
                " prompt. Give only its end: the model remembers far less."
            )
    return prompt.getvalue()


# Printing samples.


def _print_samples(
    model: TextModel, prompt: str, prefix: Prefix, settings: GenerateSettings
) -> None:
    config = settings.prompt
    wanted = max(1, min(config.samples, _MAX_WAITING_TOKENS // settings.generate.max_tokens))
    batch_size = model.batch_size_that_fits(wanted, model.decoding_context)
    prefixes = itertools.repeat(prefix, config.samples)

    started = time.perf_counter()
    all_pieces = generation.generate(model, prefixes, settings.generate, batch_size)
    all_pieces = itertools.chain([next(all_pieces)], all_pieces)
    first_step_ended = time.perf_counter()

    tokens = 0
    for number, (sample, pairs) in enumerate(itertools.groupby(all_pieces, lambda pair: pair[0])):
        pieces = (piece for _, piece in pairs)
        if config.json:
            text = "".join(pieces)
            row = {"sample": number, "text": text, "tokens": sample.tokens, "end": sample.ended}
            _print_json(row, prompt if config.echo else None, model.vocabulary.holds_ids)
        else:
            if number:
                print("---")
            text = _print_as_it_comes(prompt if config.echo else "", pieces, config.remember)
        if config.remember:  # The next turn starts on a new line, as it does on the screen.
            prefix.extend(text.removesuffix("\n") + "\n")
        tokens += sample.tokens

    # The first step reads the prompt and compiles, so it counts only if it is the only one.
    speed = tokens / (first_step_ended - started)
    if tokens > batch_size:
        speed = (tokens - batch_size) / (time.perf_counter() - first_step_ended)
    log.info("Generated %d tokens, %.1f tok/s", tokens, speed)


def _print_as_it_comes(prompt: str, pieces: Iterable[str], keeps_text: bool) -> str:
    """Prints one sample, and ends its line. Returns its text if `keeps_text`."""
    kept = io.StringIO(newline="")
    print(prompt, end="")
    last = prompt
    for piece in filter(None, pieces):
        print(piece, end="", flush=True)
        last = piece
        if keeps_text:
            kept.write(piece)
    if not last.endswith("\n"):
        print(flush=True)
    return kept.getvalue()


def _print_json(row: dict[str, Any], prompt: str | None, holds_ids: bool) -> None:
    if prompt is not None:
        row = {"prompt": prompt, **row}
    if holds_ids:
        row["ids"] = text_as_ids(row["text"])
    print(json.dumps(row, ensure_ascii=False).translate(_LINE_SEPARATORS), flush=True)
