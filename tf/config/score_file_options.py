"""The flags that say which file `score` and `generate` read, and how."""

from .corpus_options import DEFAULT_SEPARATOR, codec_name
from .fields import Settings, setting


class InputConfig(Settings):
    """Format of the input."""

    encoding: str | None = setting(
        None, "The encoding of text that is not UTF-8 or UTF-16, such as latin-1."
    )
    text_field: tuple[str, ...] = setting(
        (),
        "The column with the text in a CSV, JSON or Parquet file: a name, a path such as post.body,"
        " or a number. Several columns are joined.",
        repeated=True,
    )
    plain_text: bool = setting(
        False, "Read the input as plain text, even if its suffix names a format such as CSV."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        codec_name(self.encoding)


class ScoreFileConfig(Settings):
    """Files to score."""

    input: str = setting(
        "-",
        "A text file, a CSV, JSON or Parquet file, or a folder to score; - is standard input.",
        path=True,
    )
    output: str | None = setting(
        None,
        "Write the input's rows to this new file, with the scores as further columns.",
        path=True,
    )
    context_field: str | None = setting(
        None, "The column with a text to put before each scored text, like --context."
    )
    documents: str | None = setting(
        None,
        "What gets a score. By default it is a line of a text file, a row of a CSV, JSON or"
        " Parquet file, or a file of a folder.",
        choices=("files", "lines", "paragraphs"),
    )
    group_by: tuple[str, ...] = setting(
        (), "Rows with the same value in this column are one text.", repeated=True
    )
    document_separator: str | None = setting(
        None,
        f"The text that separates documents. By default it is {DEFAULT_SEPARATOR}, and '' turns"
        " this off.",
    )
    word_rows: bool = setting(
        False,
        "The input has one word in each row: score the rows as running text. --group_by divides"
        " them into separate texts.",
    )
    word_table: bool = setting(
        False, "Give a row for each word of each text, with its surprisal and the input's columns."
    )
