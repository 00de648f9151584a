"""The flags that say which file `score` and `generate` read, and how."""

from .corpus_options import codec_name
from .fields import Settings, setting


class InputConfig(Settings):
    """Input files."""

    encoding: str | None = setting(None, "Encoding of text that is not UTF-8 or UTF-16.")
    text_field: tuple[str, ...] = setting(
        (),
        'The column of text, if not "text": a name, a dotted path or a number. Repeat it to join'
        " several.",
        repeated=True,
    )
    plain_text: bool = setting(False, "Read the input as lines, even if it is a table.")

    def __post_init__(self) -> None:
        super().__post_init__()
        codec_name(self.encoding)


class ScoreFileConfig(Settings):
    """Files to score."""

    input: str = setting(
        "-", "Lines, a table, or a folder of texts; - is standard input.", path=True
    )
    output: str | None = setting(
        None, "A new file for the input's table, with the scores added.", path=True
    )
    context_field: str | None = setting(None, "The column that holds each text's context.")
    word_rows: bool = setting(False, "Each row is the next word of one running text.")
