"""The flags that say where a corpus is and how its text becomes ids."""

import codecs
import dataclasses

from ..errors import UserError
from .datasets import DATASETS
from .fields import Settings, setting

MAX_VOCABULARY = 2**24  # Also keeps every id within four bytes of a record.


@dataclasses.dataclass(frozen=True)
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


@dataclasses.dataclass(frozen=True)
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
    text_field: str | None = setting(
        None, 'The column of text in CSV, JSON Lines or Parquet, if not "text".'
    )
    plain_text: bool | None = setting(None, "Read CSV and JSON as they stand, not as tables.")


def codec_name(encoding: str | None) -> str | None:
    """Python's own name for what --encoding says."""
    try:
        "".encode(encoding or "utf-8")  # Unlike `lookup`, this refuses codecs such as base64.
        return codecs.lookup(encoding).name if encoding else None
    except (LookupError, ValueError):
        raise UserError(
            f"--encoding={encoding} is not a text encoding. Try utf-8, latin-1, cp1252 or gb18030."
        ) from None
