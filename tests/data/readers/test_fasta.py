"""FASTA files give one document for each sequence."""

import gzip
import random
import textwrap

import pytest
from corpora import documents
from table_files import scored_texts

from transformer_xl.system.errors import UserError

SEQUENCES = ["".join(random.Random(seed).choices("ACGT", k=250)) for seed in range(3)]


def fasta(width, sequences=SEQUENCES):
    records = (f">gene {n}\n{textwrap.fill(text, width)}\n" for n, text in enumerate(sequences))
    return "".join(records)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.fasta", fasta(60)),
        ("a.fa", fasta(80)),
        ("a.fna.gz", gzip.compress(fasta(60).encode())),
        ("windows.faa", fasta(60).replace("\n", "\r\n").encode("utf-8-sig")),
        ("spaced.fa", "; a comment\n\n" + fasta(60).replace(">", "\n>")),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_train_and_score_get_the_same_sequences_however_they_are_wrapped(save, name, content):
    path = save(name, content)
    assert documents(path) == scored_texts(path) == SEQUENCES


def test_a_sequence_of_many_pieces_stays_whole(save):
    chromosome = SEQUENCES[0] * 1000
    content = ">1\n" + "".join(f"{chromosome[n : n + 50]}\n" for n in range(0, 250_000, 50))
    assert documents(save("a.fa", content)) == [chromosome]


def test_a_header_without_a_sequence_keeps_its_row(save):
    assert scored_texts(save("a.fa", ">a\n>b\nACGT\n>c\n")) == [None, "ACGT", None]


def test_a_file_without_a_header_is_refused(save):
    with pytest.raises(UserError, match=r"a\.fa is not FASTA.*--plain_text"):
        documents(save("a.fa", "ACGT\n>b\nACGT\n"))


def test_plain_text_keeps_the_headers(save):
    assert documents(save("a.fa", fasta(60)), plain_text=True) == [fasta(60)]
