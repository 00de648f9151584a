"""The `generate` command: continues prompts with a trained model."""

import io
import itertools
import json
import sys
import time
from collections.abc import Iterator

from ..config.inference_options import GenerateConfig, PromptConfig
from ..config.model_options import DeviceConfig
from ..config.score_file_options import InputConfig
from ..data.readers.tables import Reading
from ..inference import generation
from ..inference.text_model import Prefix, TextModel
from ..system.console import log
from ..system.errors import UserError
from .model_flags import ModelSettings, load_model

MAX_PROMPT_LENGTH = 2**24  # Characters.
_HELD_TOKENS = 2**22  # Of the samples that wait for their turn to be printed.
_LINE_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}  # To some readers.


class GenerateSettings(ModelSettings):
    prompt: PromptConfig
    generate: GenerateConfig
    input: InputConfig
    device: DeviceConfig


def generate(settings: GenerateSettings) -> None:
    source, asked = settings.prompt, _prompts(settings.prompt, settings.input)
    prompts = asked if source.interactive else list(asked)  # A bad file is refused at once.
    model = load_model(settings)
    remembered = Prefix(model, lasting=True) if source.remember else None
    for prompt in prompts:
        if source.prompt_file:
            prompt = model.vocabulary.with_own_line_ends(prompt)
        prefix = remembered or Prefix(model)
        prefix.add_prompt(prompt)
        _print_samples(model, prompt, prefix, settings)


def _prompts(source: PromptConfig, how: InputConfig) -> Iterator[str]:
    """A file is one prompt, without its last line end."""
    if not (name := "-" if source.interactive else source.prompt_file):
        if how != InputConfig():
            raise UserError("--encoding and the flags for tables need --prompt_file.")
        yield source.prompt
        return
    plain = how.plain_text or not (how.text_field or ".jsonl" in name.lower())
    invitation, text, end = "> " * (source.interactive and sys.stdin.isatty()), io.StringIO(), ""
    print(invitation, end="", file=sys.stderr, flush=True)
    with Reading(how.encoding, how.text_field, plain).records(name, MAX_PROMPT_LENGTH) as lines:
        for line in lines:
            if source.interactive:
                yield line.text or ""
                print(invitation, end="", file=sys.stderr, flush=True)
            elif text.write(end + (line.text or "")) and text.tell() > MAX_PROMPT_LENGTH:
                raise UserError(
                    f"{name} has more than {MAX_PROMPT_LENGTH:,} characters, which is the limit for"
                    " a prompt. Give only its end: the model remembers far less."
                )
            end = line.line_end or "\n"
    if not source.interactive:
        yield text.getvalue()


def _print_samples(
    model: TextModel, prompt: str, prefix: Prefix, settings: GenerateSettings
) -> None:
    source, config, tokens = settings.prompt, settings.generate, 0
    wanted = max(1, min(source.samples, _HELD_TOKENS // config.max_tokens))
    streams, started = model.streams_that_fit(wanted, model.stepping), time.perf_counter()
    pieces = generation.generate(model, (prefix for _ in range(source.samples)), config, streams)
    # The first step reads the prompt and compiles, so it is no part of the speed.
    pieces, warm = itertools.chain([next(pieces)], pieces), time.perf_counter()
    for number, (sample, own) in enumerate(itertools.groupby(pieces, lambda pair: pair[0])):
        kept, last = io.StringIO(), prompt if source.echo else ""
        if not source.json:
            print("---\n" if number else "", last, sep="", end="")
        for _, piece in own:
            if source.json or source.remember:
                kept.write(piece)
            if piece and not source.json:
                print(last := piece, end="", flush=True)
        text, tokens = kept.getvalue(), tokens + sample.tokens
        if source.json:
            row = {"sample": number, "text": text, "tokens": sample.tokens, "end": sample.ended}
            row = {"prompt": prompt, **row} if source.echo else row
            print(json.dumps(row, ensure_ascii=False).translate(_LINE_SEPARATORS), flush=True)
        elif not last.endswith("\n"):
            print(flush=True)
        if source.remember:  # The next turn starts on a new line, as it does on the screen.
            prefix.extend(text.removesuffix("\n") + "\n")
    later = tokens - streams
    speed = later / (time.perf_counter() - warm) if later > 0 else tokens / (warm - started)
    log.info("Generated %d tokens, %.1f tok/s", tokens, speed)
