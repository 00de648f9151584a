"""The flags that say which file `score` and `generate` read, and how."""

from .corpus_options import DEFAULT_SEPARATOR, codec_name
from .fields import Settings, setting


class InputConfig(Settings):
    """Input files."""

    encoding: str | None = setting(None, "The encoding of text that is not UTF-8 or UTF-16.")
    text_field: tuple[str, ...] = setting(
        (),
        'The column of text, if it is not "text": a name, a dotted path or a number. Repeat the'
        " flag to join several.",
        repeated=True,
    )
    plain_text: bool = setting(False, "Read the input as lines, even if it is a table.")

    def __post_init__(self) -> None:
        super().__post_init__()
        codec_name(self.encoding)


class ScoreFileConfig(Settings):
    """Files to score."""

    input: str = setting(
        "-", "A file of lines, a table, or a folder of texts; - is standard input.", path=True
    )
    output: str | None = setting(
        None, "A new file for the input's table, with the scores as further columns.", path=True
    )
    context_field: str | None = setting(None, "The column that holds each text's context.")
    documents: str | None = setting(
        None,
        "What gets a score. By default it is a line of a file, a row of a table, or a file of a"
        " folder.",
        choices=("files", "lines", "paragraphs"),
    )
    group_by: tuple[str, ...] = setting(
        (), "Rows with the same value in this column are one text.", repeated=True
    )
    document_separator: str | None = setting(
        None, f"The text between two documents. By default it is {DEFAULT_SEPARATOR}; '' is none."
    )
    word_rows: bool = setting(
        False, "Each row of the input is the next word of a running text, or of its --group_by."
    )
    word_table: bool = setting(
        False, "Give a row for each word of each text, with its surprisal and the input's columns."
    )
