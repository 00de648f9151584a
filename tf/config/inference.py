"""The settings of `score` and `generate`."""

import dataclasses

from ..errors import UserError
from .fields import Settings, setting


@dataclasses.dataclass(frozen=True)
class TextModelConfig(Settings):
    """Reading text."""

    hide_empty: bool = setting(False, "Mask the memory of zeros that a text starts on.")
    data_dir: str = setting("", "The corpus of a model that holds no vocabulary.", path=True)


@dataclasses.dataclass(frozen=True)
class ScoreConfig(Settings):
    """Scoring."""

    context: str = setting("", "Score each text after this one.")
    document: bool = setting(False, "Score each text after all those before it.")
    end_of_line: bool = setting(True, "Score the end of each line too.")
    per_token: bool = setting(False, "Also give each token and its log-probability.")
    per_word: bool = setting(False, "Also give each word, its place and its surprisal in bits.")
    batch_size: int | None = setting(None, "The most texts read side by side.", minimum=1)


@dataclasses.dataclass(frozen=True)
class PromptConfig(Settings):
    """Prompt."""

    prompt: str = setting("", "The text to continue.")
    prompt_file: str | None = setting(None, "Continue this file; - is standard input.", path=True)
    interactive: bool = setting(False, "Continue each line of standard input in turn.")
    remember: bool = setting(False, "Also remember all the earlier turns.", needs="interactive")
    samples: int = setting(1, "Continuations of each prompt.", minimum=1)
    echo: bool = setting(True, "Print the prompt before its continuation.")
    json: bool = setting(False, "Print each sample as one line of JSON.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.prompt) + bool(self.prompt_file) + self.interactive > 1:
            raise UserError("Give only one of --prompt, --prompt_file and --interactive.")
        if self.remember and self.samples > 1:
            raise UserError("--remember follows one text. Leave --samples out.")


@dataclasses.dataclass(frozen=True)
class GenerateConfig(Settings):
    """Generation: the temperature applies first, then top_k, then top_p."""

    temperature: float = setting(1.0, "Divides the log-probabilities; 0 is greedy.", minimum=0)
    top_k: int = setting(0, "If above 0, keep only this many of the likeliest tokens.", minimum=0)
    top_p: float = setting(1.0, "Keep the fewest tokens that hold this share.", above=0, maximum=1)
    max_tokens: int = setting(100, "Tokens to generate for each sample.", minimum=1)
    seed: int | None = setting(None, "Makes the samples repeatable.", minimum=0)
    stop_at_line_end: bool = setting(False, "End a sample at its first line end.")
    allow_unknown: bool = setting(False, "Let the model write <unk>.")
    stop: tuple[str, ...] = setting((), "End a sample before this text.", repeated=True)
    no_repeat_ngram: int = setting(0, "Repeat no run of this many tokens.", minimum=0, maximum=64)

    def __post_init__(self) -> None:
        super().__post_init__()
        if "" in self.stop:
            raise UserError("--stop needs a text. An empty one would end every sample at once.")
