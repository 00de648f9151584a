"""Which files of a folder are read, which are skipped, and when too much would be lost."""

import base64
import gzip
import hashlib
import io
import json
import random
import tarfile

import pytest
from corpora import Prepared, Splits, documents, read, write_files
from hypothesis import given, settings
from hypothesis import strategies as st
from miniatures import joined, prose
from table_files import as_csv, as_json_lines, zipped

from transformer_xl.system.errors import UserError

LINES = prose(300)
TEXT = joined(LINES)
OTHER_TEXT = joined(prose(300, seed=1))
PNG = b"\x89PNG" + bytes(99)
POSTS = as_csv([["id", "body"], *enumerate(prose(3000, seed=1))])


def sha(number):
    return hashlib.sha256(bytes([number])).hexdigest()


LOCK_FILE = joined(
    f'  {{ url = "https://example.org/packages/{sha(n)[4:]}/name-1.{n}-cp312-cp312-linux_x86_64.whl",'
    f' hash = "sha256:{sha(n + 1)}", size = 1{n}345 }},'
    for n in range(200)
)
BASE64 = base64.encodebytes(random.Random(0).randbytes(9000)).decode()


def skipped(folder, **flags):
    return {entry.file.name: entry.reason for entry in read(folder, **flags).skipped}


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        (".notes.txt", "x", "hidden"),
        (".git/config", "x", "hidden"),
        ("__MACOSX/book.txt", "x", "hidden"),
        ("empty.txt", "", "without text"),
        ("blank.csv", "id,text,body\n1,,Hello\n2,,there\n", "without text"),
        ("cover.png", PNG, "binary format"),
        ("cover", PNG, "binary format"),
        ("song.mp3", bytes(99_999), "binary format"),
        ("README.md", OTHER_TEXT, "README or LICENSE"),
        ("LICENSE-MIT", OTHER_TEXT, "README or LICENSE"),
        ("run/model.json", '{"format_version": 3}', "a model's folder"),
        ("run/checkpoint", 'model_checkpoint_path: "a"', "a model's folder"),
        ("summary.json", "DLLL {}", "a run's report"),
        ("scored.csv", "text,log_prob,perplexity,tokens,unknown\na,-1,2,3,0\n", "`score`"),
        ("uv.lock", LOCK_FILE, "checksums"),
        ("pinned.txt", LOCK_FILE, "checksums"),
        ("attachment.txt", BASE64, "base64"),
        ("book.txt.gz", gzip.compress(TEXT.encode()), "same as another"),
        ("copy of book.txt", TEXT, "same as another"),
        ("old.zip", zipped({"books/book.txt": TEXT}), "same as another"),
        ("book.pdf", b"%PDF-" * 99_999, "must be converted"),
        ("book.json", json.dumps({"title": "A", "about": OTHER_TEXT}), "describes a file"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_what_is_not_the_users_text_is_skipped_with_a_reason(tmp_path, name, content, reason):
    write_files(tmp_path, {"book.txt": TEXT, name: content})
    [(skipped_name, why)] = skipped(tmp_path).items()
    assert skipped_name.startswith(name.split("/")[0])
    assert reason in why
    assert documents(tmp_path) == [TEXT]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("dna.txt", joined("".join(random.Random(n).choices("ACGT", k=70)) for n in range(99))),
        (
            "pi.txt",
            joined("".join(random.Random(n).choices("0123456789", k=70)) for n in range(99)),
        ),
        ("page.md", f"![](data:image/png;base64,{BASE64 * 6})\n{OTHER_TEXT * 12}"),
        ("License to Wed.txt", "a story"),
        ("license-plates.txt", "AB 123"),
        ("docs/README.md", "a page of the manual"),
        ("notes/checkpoint", "Charlie"),
        ("__tests__/a.js", "expect(sum(1, 2)).toBe(3);"),
        ("irc.txt", "<ann> \x02hello\x02\n" * 99),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_text_that_only_resembles_those_is_read(tmp_path, name, content):
    assert content in documents(write_files(tmp_path, {"book.txt": TEXT, name: content}))


def test_a_file_that_the_user_names_is_read_whatever_it_holds(tmp_path):
    write_files(tmp_path, {"uv.lock": LOCK_FILE, "a.py": TEXT})
    assert documents(tmp_path / "uv.lock", documents="files") == [LOCK_FILE]
    assert documents(tmp_path, files=("*.lock",), documents="files") == [LOCK_FILE]


def test_an_archive_beside_its_half_unpacked_copy_is_read_in_full(tmp_path):
    files = {"corpus.txt.gz": gzip.compress(TEXT.encode()), "corpus.txt": TEXT[:500]}
    assert TEXT in documents(write_files(tmp_path, files))


def tarred(files, mode):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


BOTH_BOOKS = {"a.txt": TEXT, "b.txt": OTHER_TEXT}
UNREADABLE_ARCHIVES = {
    "corpus.tar.gz": tarred(BOTH_BOOKS, "w:gz"),
    "more.txz": tarred(BOTH_BOOKS, "w:xz"),
    "more.txt.lz4": b"\x04\x22\x4d\x18" + OTHER_TEXT.encode(),
    "more.feather": b"ARROW1" + OTHER_TEXT.encode(),
    "nested.zip": zipped({"inner.zip": zipped(BOTH_BOOKS)}),
}


@pytest.mark.parametrize("name", UNREADABLE_ARCHIVES)
def test_an_archive_that_cannot_be_read_counts_as_lost_whatever_its_name(tmp_path, name):
    write_files(tmp_path, {"corpus/a.txt": TEXT, name: UNREADABLE_ARCHIVES[name]})
    with pytest.raises(UserError, match=f"would be lost, in {name}.*--files"):
        read(tmp_path)


def test_a_folder_of_irc_logs_is_read_in_full(tmp_path):
    logs = {f"{n}.txt": joined(f"<ann> \x02{line}\x02" for line in prose(99, n)) for n in range(9)}
    files = logs | {"book.txt": TEXT}
    assert documents(write_files(tmp_path, files)) == list(files.values())


def test_files_of_the_same_name_and_size_are_both_read(tmp_path):
    reversed_text = joined(LINES[::-1])
    files = {"2022.zip": zipped({"part-00.txt": TEXT}), "2023/part-00.txt": reversed_text}
    assert documents(write_files(tmp_path, files)) == [TEXT, reversed_text]


def test_files_that_differ_only_after_a_long_common_start_are_both_read(tmp_path):
    files = {f"{ending}.txt": TEXT * 5 + ending for ending in ("a", "b", "c")}
    assert documents(write_files(tmp_path, files)) == list(files.values())


def test_the_command_stops_and_names_files_in_utf16_without_a_mark(tmp_path):
    chinese = "話說天下大勢，分久必合，合久必分。\n" * 300
    files = {f"{n}.txt": f"{chinese}{n}".encode("utf-16-le") for n in range(9)}
    write_files(tmp_path, files | {"book.txt": TEXT})
    with pytest.raises(UserError, match=r"would be lost, in 0\.txt, 1\.txt.*--encoding=utf-16-le"):
        read(tmp_path)


def test_a_small_unreadable_file_is_skipped_as_a_whole_with_a_warning(tmp_path):
    late_fault = TEXT.upper().encode() * 5 + b"caf\xe9"
    files = {"book.txt": joined(prose(20_000)), "latin.txt": late_fault}
    prepared = Prepared(write_files(tmp_path, files), tokenizer="byte")
    assert "Warning: Not read: latin.txt." in prepared.log
    assert LINES[0].upper() not in prepared.lines()


def test_an_unreadable_named_split_stops_the_command_however_small_it_is(tmp_path):
    write_files(tmp_path, {"train.txt": TEXT, "valid.txt": b"caf\xe9"})
    with pytest.raises(UserError, match=r"valid\.txt is not UTF-8"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("thesis.pdf", b"%PDF-" * 99_999, "Convert it to plain text"),
        ("books.zip", zipped({"b.txt": OTHER_TEXT})[:-30], "download it again"),
        ("catalogue.csv", as_csv([["title", "url"], *[["A", "b" * 99]] * 300]), "--text_field"),
    ],
    ids=["a PDF", "a damaged archive", "a table without text"],
)
def test_losing_over_a_tenth_of_the_text_needs_the_users_word(tmp_path, name, content, advice):
    write_files(tmp_path, {"a.txt": TEXT, name: content})
    with pytest.raises(UserError, match=f"would be lost, in {name}.*{advice}.*--files"):
        read(tmp_path)
    assert documents(tmp_path, files=("*.txt",)) == [TEXT]


def test_a_table_beside_a_note_is_read(tmp_path):
    write_files(tmp_path, {"posts.csv": POSTS, "note.txt": "from a forum"})
    assert len(documents(tmp_path)) == 3001


def test_answering_the_question_about_a_table_loses_no_plain_text_beside_it(tmp_path):
    write_files(tmp_path, {"posts.csv": POSTS, "book.txt": TEXT * 9})
    with pytest.raises(UserError, match="--text_field='body'"):
        read(tmp_path)
    assert documents(tmp_path, text_field=("body",)) == [TEXT * 9, *prose(3000, seed=1)]


def test_text_field_is_refused_if_no_table_has_the_column(tmp_path):
    write_files(tmp_path, {"posts.txt": POSTS, "source.json": '{"site": "a forum"}'})
    with pytest.raises(UserError, match=r"No CSV, .* has the column 'body'.*--files='\*.txt'"):
        read(tmp_path, text_field=("body",))
    assert len(documents(tmp_path, text_field=("body",), files=("*.txt",))) == 3000


def test_the_question_about_a_table_suggests_no_column_of_numbers(tmp_path):
    records = ({"body": line, "embedding": [0.123456] * 99} for line in LINES)
    with pytest.raises(UserError, match="--text_field='body'"):
        read(write_files(tmp_path, {"a.jsonl": as_json_lines(records)}))


def test_files_takes_a_name_that_looks_like_a_pattern(tmp_path):
    write_files(tmp_path, {"book[1].txt": TEXT, "notes.txt": OTHER_TEXT})
    assert documents(tmp_path, files=("book[1].txt",)) == [TEXT]


def test_a_table_without_the_corpus_column_is_not_read_for_another(tmp_path):
    write_files(tmp_path, {"posts.csv": POSTS, "users.csv": "id,bio\n1,I like long walks\n"})
    assert skipped(tmp_path) == {"users.csv": "unreadable"}


def test_tables_that_the_user_picks_may_each_have_their_own_column(tmp_path):
    write_files(tmp_path, {"posts.csv": POSTS, "users.csv": "id,bio\n1,I like long walks\n"})
    assert "I like long walks" in documents(tmp_path, files=("*",))


def test_a_short_article_has_its_text_where_the_others_do(tmp_path):
    articles = [{"title": "A title", "body": line} for line in LINES[:30]]
    articles[9] = {"title": LINES[40], "body": "Video"}
    write_files(tmp_path, {f"{n:02}.json": json.dumps(each) for n, each in enumerate(articles)})
    assert documents(tmp_path) == [article["body"] for article in articles]


def test_files_chooses_and_later_commands_remember_it(tmp_path):
    write_files(tmp_path, {"src/a.py": TEXT, "b.c": "int b;", "big.txt": OTHER_TEXT})
    Prepared(tmp_path, "--files=*.py", "--files=*.c", tokenizer="byte")
    assert sorted(Prepared(tmp_path).lines()) == sorted([*LINES, "int b;"])


@pytest.mark.parametrize("path", ["in/wiki.zip", "in"])
def test_an_archive_is_read_as_its_folder(tmp_path, path):
    names = ["README.md", "wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"]
    write_files(tmp_path, {"in/wiki.zip": zipped({f"wiki/{name}": name for name in names})})
    assert documents(tmp_path / path) == names[1:]


def test_links_to_folders_are_followed_once(tmp_path):
    write_files(tmp_path, {"corpus/a/1.txt": TEXT, "elsewhere/2.txt": "linked\n"})
    links = {"b": "elsewhere", "c": "elsewhere", "0": "corpus/a", "up": ".", "gone": "nowhere"}
    for name, target in links.items():
        (tmp_path / "corpus" / name).symlink_to(tmp_path / target)
    corpus = read(tmp_path / "corpus")
    assert [file.name for file, _ in corpus.read_files()] == ["a/1.txt", "b/2.txt"]


FOLDERS = st.sampled_from(["", "", "a/", "a/b/", "train/", "valid/", "test/", ".old/"])
STEMS = st.sampled_from(["x", "y", "train", "valid", "test", "README", ".x", "x-test"])
SUFFIXES = st.sampled_from([".txt", ".txt", ".md", ".py", "_", ".csv", ".jsonl", ".png", ".txt.gz"])


def content_of(suffix, lines):
    if suffix == ".csv":
        return as_csv([["id", "text"], *enumerate(lines)])
    if suffix == ".jsonl":
        return as_json_lines([{"text": None}, *({"text": line} for line in lines)])
    return {".png": PNG, ".txt.gz": gzip.compress(joined(lines).encode())}.get(
        suffix, joined(lines)
    )


@settings(max_examples=50)
@given(
    st.dictionaries(st.tuples(FOLDERS, STEMS, SUFFIXES), st.integers(1, 40), max_size=4),
    st.sampled_from([{}, {"files": ("*",)}, {"documents": "lines"}, {"documents": "files"}]),
)
def test_every_line_is_in_one_split_unless_its_file_is_listed(tmp_path_factory, counts, flags):
    folder = tmp_path_factory.mktemp("any")
    lines_of = {}
    for path, count in ({("", "book", ".txt"): 99} | counts).items():
        name = "".join(path)
        lines_of[name] = prose(count, seed=name)
        write_files(folder, {name: content_of(path[-1], lines_of[name])})
    try:
        listed = tuple(skipped(folder, **flags))
    except UserError as error:
        assert "--files" in str(error) and "files" not in flags
        return
    expected = [lines for name, lines in lines_of.items() if not name.startswith(listed)]
    assert sorted(Splits(folder, {}, **flags).lines()) == sorted(sum(expected, []))  # noqa: RUF017
