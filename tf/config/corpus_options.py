"""The standard data sets, and the flags that say where a text is and how it becomes ids."""

import codecs
import dataclasses
from collections.abc import Mapping
from typing import Any

from ..system.errors import UserError
from .fields import Settings, setting

SPLITS = ("train", "valid", "test")
EOS, UNK = "<eos>", "<unk>"

LM1B_VOCABULARY = "1b_word_vocab.txt"
LM1B_SHARDS = (
    "1-billion-word-language-modeling-benchmark-r13output"
    "/training-monolingual.tokenized.shuffled/news.en-*"
)


@dataclasses.dataclass(frozen=True)
class Dataset:
    folder: str
    kind: str = "word"  # What a token stands for, though the files always hold spaced symbols.
    style: str = "plain"  # How raw text is brought into the files' form; see Vocabulary.
    counted: tuple[str, ...] = SPLITS  # The splits that the vocabulary comes from.
    line_start: str = ""
    line_end: str = EOS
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


MAX_VOCABULARY = 2**24  # Also keeps every id within four bytes of a record.
AT_THE_END = "end"
TOKEN_FLAGS = ("tokenizer", "vocabulary", "min_count", "max_vocab")


class DataPaths(Settings):
    """Data."""

    KEPT = "eval"

    data_dir: str = setting("", "A corpus folder, its tfrecords folder, or one file.", path=True)
    record_info_dir: str = setting(
        "", "Folder of record_info-*.json, if not the tfrecords folder.", path=True
    )
    corpus_info_path: str = setting(
        "", "A corpus-info.json to use in place of the corpus's own.", path=True
    )


class CorpusConfig(Settings):
    """Corpus (a flag left out has the value that `prepare` was given)."""

    KEPT = "start"

    dataset: str | None = setting(
        None, "Whose rules the text follows; custom is any text.", choices=tuple(DATASETS)
    )
    tokenizer: str | None = setting(
        None,
        "The tokens of a custom corpus; a new one gets words.",
        choices=("word", "char", "byte", "bpe"),
    )
    cutoffs: tuple[int, ...] | None = setting(
        None, "Ids at which the softmax's clusters start, as in 2000,10000; 0 for none.", minimum=0
    )
    encoding: str | None = setting(None, "Encoding of text that is not UTF-8 or UTF-16.")
    vocabulary: str | None = setting(
        None, "Use the ids of this model folder, word list or tokenizer.json.", path=True
    )
    min_count: int | None = setting(None, "Words rarer than this in train become <unk>.", minimum=1)
    max_vocab: int | None = setting(
        None,
        "Most tokens in a word or bpe vocabulary; a new bpe one gets 8192.",
        minimum=3,
        maximum=MAX_VOCABULARY,
    )
    add_words: bool | None = setting(
        None, "Add the text's new words to a model's vocabulary; the old ones keep their ids."
    )
    text_field: tuple[str, ...] | None = setting(
        None,
        "A table's column of text, as in body or post.body. Several are joined.",
        repeated=True,
    )
    plain_text: bool | None = setting(None, "Read CSV and JSON as they stand, not as tables.")
    files: tuple[str, ...] | None = setting(
        None, "Read the files of the folder that match this pattern, as in '*.py'.", repeated=True
    )
    documents: str | None = setting(
        None,
        "What one document is. By default a file or a row, and a line of a sorted list.",
        choices=("files", "lines", "paragraphs"),
    )


class RecordConfig(Settings):
    """Records (`train` and `eval` also work without them)."""

    train_batch_size: int = setting(256, "Batch size of training; 0 skips the split.", minimum=0)
    batch_chunk: int = setting(1, "Chunks that training cuts a batch into.", minimum=1)
    valid_batch_size: int = setting(256, "Batch size of the valid split; 0 skips it.", minimum=0)
    eval_batch_size: int = setting(
        16, "Above 0, write only the test split; with 0, train and valid.", minimum=0
    )
    tgt_len: int = setting(70, "Tokens in a segment.", minimum=1, maximum=2**26)
    num_passes: int = setting(10, "Rotated copies of the train split.", minimum=1, maximum=10_000)
    num_shuffle: int = setting(4, "Shuffled copies of each lm1b shard.", minimum=1, maximum=100)
    num_procs: int = setting(1, "Processes that share lm1b's shards.", minimum=1, maximum=1024)
    seed: int = setting(0, "Fixes the rotations and the shuffles.", minimum=0)

    def batch_sizes(self) -> dict[str, int]:
        """Of the splits to write."""
        if self.eval_batch_size:
            return {"test": self.eval_batch_size}
        streams, rest = divmod(self.train_batch_size, self.batch_chunk)
        if rest:
            raise UserError(
                f"--batch_chunk={self.batch_chunk} does not divide"
                f" --train_batch_size={self.train_batch_size}."
            )
        sizes = {"train": streams, "valid": self.valid_batch_size}
        return {split: size for split, size in sizes.items() if size}


class Recipe(CorpusConfig):
    """All that decides the ids of a text. `vocabulary` identifies a given one, wherever it now is.

    With `grows`, that one gets the tokens that it lacks. With `counted_here`, its words were
    counted in this text, which needs no rules for raw text. `held_out` is None for a sample by
    content, the key of earlier ids for no more than they held out, or a release's AT_THE_END.
    """

    grows: bool | None = None
    counted_here: bool | None = None
    held_out: str | None = None

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> "Recipe":
        """From flags or from JSON. A flag that is off equals one that was left out."""
        on: dict[str, Any] = {n: tuple(v) if type(v) is list else v for n, v in values.items() if v}
        return cls(**on)

    def checked(self) -> "Recipe":
        names = ("min_count", "max_vocab", "add_words", "text_field", "files", "documents")
        own_way = [name for name in names if getattr(self, name)]
        own_way += ["tokenizer"] * (self.tokenizer != DATASETS[self.dataset or "custom"].kind)
        if self.dataset != "custom" and own_way:
            raise UserError(
                f"The tokens of {self.dataset} are fixed. Flags such as --{own_way[0]} need"
                " --dataset=custom, and a folder that was not prepared as another."
            )
        if self.add_words and not (self.vocabulary and self.tokenizer == "word"):
            raise UserError(
                "--add_words needs a model of words, named by --warm_start_path or --vocabulary."
            )
        if self.min_count and self.tokenizer != "word":
            raise UserError(f"--min_count is for words, not for --tokenizer={self.tokenizer}.")
        if self.max_vocab and self.tokenizer not in ("word", "bpe"):
            raise UserError(f"--max_vocab is for word and bpe, not --tokenizer={self.tokenizer}.")
        if self.max_vocab and self.tokenizer == "bpe" and self.max_vocab < 256:
            raise UserError("--max_vocab must be at least 256 for bpe, one for each byte.")
        return self


def codec_name(encoding: str | None) -> str | None:
    """Python's own name for what --encoding says."""
    try:
        "".encode(encoding or "utf-8")  # Unlike `lookup`, this refuses codecs such as base64.
        return codecs.lookup(encoding).name if encoding else None
    except (LookupError, ValueError):
        raise UserError(
            f"--encoding={encoding} is not a text encoding. Try utf-8, latin-1, cp1252 or gb18030."
        ) from None
