"""The work of `generate`: takes prompts from where the user has them, and prints their samples."""

import io
import itertools
import json
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator

from ..config.inference import GenerateConfig, PromptConfig, SamplingConfig
from ..config.score_files import InputConfig
from ..console import log
from ..errors import UserError
from ..text.tables import Reading, Record
from .generation import Group, add_prompt, generate_groups
from .text_model import Prefix, TextModel

MAX_PROMPT_LENGTH = 2**24  # Characters.
_HELD_TOKENS = 2**24  # Of the samples that wait for the first of their group to be printed.
_BETWEEN_SAMPLES = "---\n"
_LINE_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # To some readers.


def continue_prompts(
    load: Callable[[], TextModel],
    source: PromptConfig,
    reading: InputConfig,
    config: GenerateConfig,
    sampling: SamplingConfig,
) -> None:
    if source.remember and config.samples > 1:
        raise UserError("--remember follows one text. Leave --samples out.")
    if reading != InputConfig() and not (source.interactive or source.prompt_file):
        raise UserError("--encoding and the flags for tables need --prompt_file or --interactive.")
    if source.interactive:
        prompts: Iterable[str] = _asked_for(_lines("-", reading))
    else:
        prompts = [_whole(source.prompt_file, reading) if source.prompt_file else source.prompt]
    model = load()
    remembered = Prefix(model, lasting=True) if source.remember else None
    streams = min(config.samples, _HELD_TOKENS // config.max_tokens)
    for prompt in prompts:
        if source.prompt_file:
            prompt = re.sub("\r\n?", lambda end: model.vocabulary.line_end(end[0]), prompt)
        prefix = add_prompt(remembered or Prefix(model), prompt)
        samples = (prefix for _ in range(config.samples))
        groups = generate_groups(model, samples, config, sampling, streams)
        _print_samples(prompt, groups, source, remembered)


def _lines(name: str, reading: InputConfig) -> Iterator[Record]:
    plain = reading.plain_text or not (reading.text_field or ".jsonl" in name.lower())
    chosen = Reading(reading.encoding, reading.text_field, plain)
    with chosen.records(name, MAX_PROMPT_LENGTH) as records:
        yield from records


def _whole(name: str, reading: InputConfig) -> str:
    """A file's text without its last line end."""
    text, end = io.StringIO(newline=""), ""
    for line in _lines(name, reading):
        text.write(end + (line.text or ""))
        end = line.line_end or "\n"
        if text.tell() > MAX_PROMPT_LENGTH:
            raise UserError(
                f"{name} has more than {MAX_PROMPT_LENGTH:,} characters, which is the limit for a"
                " prompt. Give only its end: the model remembers far less."
            )
    return text.getvalue()


def _asked_for(lines: Iterator[Record]) -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if (line := next(lines, None)) is None:
            return
        yield line.text or ""


def _print_samples(
    prompt: str, groups: Iterable[Group], source: PromptConfig, remembered: Prefix | None
) -> None:
    """Without --json, streams the first sample of each group, and prints the others after it."""
    shown, numbers, tokens = prompt * source.echo, itertools.count(), 0
    started, warm, cold_tokens = time.perf_counter(), 0.0, 0
    for samples, steps in groups:
        first, streamed = next(steps), None if source.json else samples[0]
        if not tokens:  # That step read the prompt and compiled, so it is no part of the speed.
            warm, cold_tokens = time.perf_counter(), len(first)
        if streamed:
            print(_BETWEEN_SAMPLES * bool(tokens) + (last := shown), end="")
        held = {own: io.StringIO() for own in samples if own is not streamed or remembered}
        for pieces in itertools.chain([first], steps):
            for own, piece in pieces.items():
                if own in held:
                    held[own].write(piece)
                if own is streamed and piece:
                    print(last := piece, end="", flush=True)
        if streamed and not last.endswith("\n"):
            print()
        for own, text in ((own, written.getvalue()) for own, written in held.items()):
            if remembered:  # The next turn starts on a new line, as it does on the screen.
                remembered.extend(text.removesuffix("\n") + "\n")
            if source.json:
                row = {
                    "sample": next(numbers),
                    "text": text,
                    "tokens": own.tokens,
                    "end": own.ended,
                }
                row = ({"prompt": prompt} if source.echo else {}) | row
                print(json.dumps(row, ensure_ascii=False).translate(_LINE_SEPARATORS))
            elif own is not streamed:
                print(_BETWEEN_SAMPLES + (shown + text).removesuffix("\n"))
        sys.stdout.flush()
        tokens += sum(own.tokens for own in samples)
    later = tokens - cold_tokens
    speed = later / (time.perf_counter() - warm) if later > 0 else tokens / (warm - started)
    log.info("Generated %d tokens, %.1f tok/s", tokens, speed)
