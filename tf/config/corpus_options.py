"""The standard data sets, and the flags that say where a text is and how it becomes ids."""

import codecs
import dataclasses

from ..system.errors import UserError
from .fields import Settings, setting

SPLITS = ("train", "valid", "test")
MAX_VOCABULARY = 2**24  # This also keeps every id within four bytes of a record.
DEFAULT_SEPARATOR = "<|endoftext|>"

TOKEN_FLAGS = ("tokenizer", "vocabulary", "min_count", "max_vocab")
# The flags that say how a user's own files are read. A standard data set takes none of them.
READING_FLAGS = (
    *("files", "valid_files", "test_files", "text_field", "plain_text"),
    *("documents", "group_by", "document_separator"),
)

LM1B_VOCABULARY = "1b_word_vocab.txt"
LM1B_SHARDS = (
    "1-billion-word-language-modeling-benchmark-r13output"
    "/training-monolingual.tokenized.shuffled/news.en-*"
)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """How NVIDIA's release tokenizes a data set. Its files always hold tokens between spaces."""

    folder: str
    kind: str = "word"  # What those tokens stand for; see `Vocabulary`.
    style: str = "plain"  # How raw text is brought into the form of the files; see `Vocabulary`.
    counted: tuple[str, ...] = SPLITS  # The splits that the vocabulary comes from.
    line_start: str = ""  # The token that each line gets before it,
    line_end: str = "<eos>"  # and the one that it gets after it.
    lower_case: bool = False
    cutoffs: tuple[int, ...] = ()


DATASETS = {
    "wt103": Dataset(
        "wikitext-103", style="wikitext", counted=("train",), cutoffs=(19997, 39997, 199997)
    ),
    "wt2": Dataset("wikitext-2", style="wikitext"),
    "ptb": Dataset("penn", lower_case=True),
    "enwik8": Dataset("enwik8", kind="byte", style="enwik8", line_end="", lower_case=True),
    "text8": Dataset("text8", kind="char", style="text8", line_end="", lower_case=True),
    "lm1b": Dataset(
        "one-billion-words",
        style="lm1b",
        line_start="<S>",
        line_end="<S>",
        cutoffs=(59997, 99997, 639997),
    ),
    "custom": Dataset("", counted=("train",)),
}
DATASETS_OF_WORDS = ("wt103", "wt2", "ptb")  # Any tokenizer can read their files as text.


class DataPaths(Settings):
    """Data."""

    RECORDED = "for_resume_and_eval"

    data_dir: str = setting(
        "", "The corpus: a file, a folder of files, or a folder of NVIDIA's tfrecords.", path=True
    )
    record_info_dir: str = setting(
        "", "The folder of record_info-*.json, if that is not the tfrecords folder.", path=True
    )
    corpus_info_path: str = setting(
        "", "A corpus-info.json to use in place of the corpus's own.", path=True
    )


class CorpusConfig(Settings):
    """Corpus. If `prepare` has been run, a flag that is left out keeps the value it had there."""

    RECORDED = "for_information"

    dataset: str | None = setting(
        None,
        "The standard data set whose rules the text follows, or custom for any other text.",
        choices=tuple(DATASETS),
    )

    # Which files are read, and how.
    files: tuple[str, ...] | None = setting(
        None, "Read only the files that match this pattern, as in '*.py'.", repeated=True
    )
    valid_files: tuple[str, ...] | None = setting(
        None, "The files that match this pattern are the valid split.", repeated=True
    )
    test_files: tuple[str, ...] | None = setting(
        None, "The files that match this pattern are the test split.", repeated=True
    )
    encoding: str | None = setting(
        None, "The encoding of text that is not UTF-8 or UTF-16, such as latin-1."
    )
    text_field: tuple[str, ...] | None = setting(
        None,
        "The column with the text in CSV, JSON or Parquet files: a name, a path such as post.body,"
        " or a number. Several columns are joined.",
        repeated=True,
    )
    plain_text: bool | None = setting(
        None, "Read every file as plain text, even if its suffix names a format such as CSV."
    )

    # What one document is.
    documents: str | None = setting(
        None,
        "What one document is. By default it is a text file, a row of a CSV, JSON or Parquet file,"
        " or a line of a sorted list.",
        choices=("files", "lines", "paragraphs"),
    )
    group_by: tuple[str, ...] | None = setting(
        None, "Rows with the same value in this column are one document.", repeated=True
    )
    document_separator: str | None = setting(
        None,
        f"The text that separates documents. By default it is {DEFAULT_SEPARATOR}, and '' turns"
        " this off.",
    )

    # How the text becomes ids.
    tokenizer: str | None = setting(
        None,
        "How your own text is split into tokens; bpe means subwords. A run without auto gets"
        " words by default.",
        choices=("word", "char", "byte", "bpe"),
    )
    vocabulary: str | None = setting(
        None, "Use the vocabulary of this model folder, word list or tokenizer.json.", path=True
    )
    min_count: int | None = setting(
        None, "Words that occur less often than this in the train split become <unk>.", minimum=1
    )
    max_vocab: int | None = setting(
        None,
        "The largest size of a vocabulary of words or subwords. For subwords it is 8192 by default."
        " For a corpus of token ids, give the size of your tokenizer's vocabulary.",
        minimum=3,
        maximum=MAX_VOCABULARY,
    )
    add_words: bool | None = setting(
        None, "Add the text's new words to a model's vocabulary. The old words keep their ids."
    )
    cutoffs: tuple[int, ...] | None = setting(
        None,
        "The token ids at which the adaptive softmax's clusters start, as in 2000,10000. With 0,"
        " the model has a plain softmax.",
        minimum=0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.plain_text and self.text_field:
            raise UserError(
                "--plain_text reads no columns, so --text_field cannot apply. Give only one."
            )
        if self.group_by and (self.documents or self.document_separator):
            other = "documents" if self.documents else "document_separator"
            raise UserError(f"--group_by and --{other} both say what a document is. Give only one.")
        if self.documents == "files" and self.document_separator:
            raise UserError("--documents=files keeps files whole. Leave --document_separator out.")

    @property
    def defines_documents(self) -> bool:
        return bool(self.documents or self.group_by or self.document_separator)


class RecordConfig(Settings):
    """NVIDIA's tfrecords. `train` and `eval` also work without them."""

    train_batch_size: int = setting(
        256, "The batch size that training will use; 0 skips the train split.", minimum=0
    )
    batch_chunk: int = setting(
        1, "The number of micro-batches that training will split a batch into.", minimum=1
    )
    valid_batch_size: int = setting(
        256, "The batch size of the valid split; 0 skips the split.", minimum=0
    )
    eval_batch_size: int = setting(
        16,
        "If above 0, write only the test split, with this batch size. With 0, write the train and"
        " valid splits.",
        minimum=0,
    )
    tgt_len: int = setting(70, "Tokens in a segment.", minimum=1, maximum=2**26)
    num_passes: int = setting(
        10,
        "Epochs to write. Each is a copy of the train split that starts at another position.",
        minimum=1,
        maximum=10_000,
    )
    num_shuffle: int = setting(
        4, "Shuffled copies to write of each shard of lm1b.", minimum=1, maximum=100
    )
    num_procs: int = setting(
        1, "Processes that work on the shards of lm1b.", minimum=1, maximum=1024
    )
    seed: int = setting(0, "Seed of the epochs' starting positions and of the shuffles.", minimum=0)

    def batch_sizes(self) -> dict[str, int]:
        """Returns the batch size of each split that is to be written."""
        if self.eval_batch_size:
            return {"test": self.eval_batch_size}
        micro_batch_size, remainder = divmod(self.train_batch_size, self.batch_chunk)
        if remainder:
            raise UserError(
                f"--batch_chunk={self.batch_chunk} does not divide"
                f" --train_batch_size={self.train_batch_size}. Change one of them."
            )
        sizes = {"train": micro_batch_size, "valid": self.valid_batch_size}
        return {split: size for split, size in sizes.items() if size}


def codec_name(encoding: str | None) -> str | None:
    """Returns Python's own name for the encoding that --encoding names."""
    try:
        "".encode(encoding or "utf-8")  # Unlike `lookup`, this refuses codecs such as base64.
        return codecs.lookup(encoding).name if encoding else None
    except (LookupError, ValueError):
        raise UserError(
            f"--encoding={encoding} is not a text encoding. Try utf-8, latin-1, cp1252 or gb18030."
        ) from None
