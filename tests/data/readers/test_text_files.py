"""Text files as people save them."""

import bz2
import gzip
import lzma
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from transformer_xl.data.find_files import archive_members
from transformer_xl.system import text_files
from transformer_xl.system.errors import UserError

CLEAN = "The café is open.\r\nIt has\ttwo rooms.\n" * 40
SAME_TEXT = {
    "mark.txt": CLEAN.encode("utf-8-sig"),
    "utf16.txt": CLEAN.encode("utf-16"),
    "utf16-be.txt": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf16-unmarked.txt": CLEAN.encode("utf-16-le"),
    "utf32.txt": CLEAN.encode("utf-32"),
    "mon café [1].txt": CLEAN.encode(),
    "a.txt.gz": gzip.compress(CLEAN.encode("utf-16")),
    "unpacked-by-the-browser.txt.gz": CLEAN.encode(),
    "packed.txt": gzip.compress(CLEAN.encode()),
    "a.txt.bz2": bz2.compress(CLEAN.encode()),
    "a.txt.xz": lzma.compress(CLEAN.encode()),
}


def saved(folder, name, data):
    (folder / name).write_bytes(data)
    return text_files.TextFile(folder / name)


def text_of(file, encoding=None):
    return "".join(text_files.read_text(file, encoding))


@pytest.mark.parametrize("name", SAME_TEXT)
def test_a_file_gives_the_text_of_the_clean_one(tmp_path, name):
    file = saved(tmp_path, name, SAME_TEXT[name])
    assert text_of(file) == CLEAN


def test_an_archive_gives_its_files_that_are_not_hidden(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("b/c.txt.gz", "a.txt", ".DS_Store", "__MACOSX/._a.txt"):
            archive.writestr(name, SAME_TEXT["a.txt.gz" if "gz" in name else "mark.txt"])
    found = archive_members(text_files.TextFile(tmp_path / "a.zip"))
    assert [(file.member, file.suffix) for file in found] == [
        ("a.txt", ".txt"),
        ("b/c.txt.gz", ".txt"),
    ]
    assert list(map(text_of, found)) == [CLEAN] * 2


def test_the_flag_names_an_encoding(tmp_path):
    assert text_of(saved(tmp_path, "a.txt", CLEAN.encode("latin-1")), "latin-1") == CLEAN


def test_a_byte_order_mark_beats_the_flag(tmp_path):
    assert text_of(saved(tmp_path, "a.txt", CLEAN.encode("utf-16")), "latin-1") == CLEAN


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16-le"])
def test_a_flag_that_would_garble_utf8_is_refused(tmp_path, encoding):
    with pytest.raises(UserError, match=r"a\.txt is UTF-8"):
        text_of(saved(tmp_path, "a.txt", CLEAN.encode()), encoding)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_the_advice_on_chinese_in_utf16_without_a_mark_can_be_followed(tmp_path, encoding):
    text = "話說天下大勢，分久必合，合久必分。\n" * 40
    file = saved(tmp_path, "a.txt", text.encode(encoding))
    with pytest.raises(UserError, match=f"--encoding={encoding}"):
        text_of(file)
    assert text_of(file, encoding) == text


def test_the_control_characters_of_an_irc_log_are_text(tmp_path):
    log = "<ann> \x02hi\x02 \x0304red\x0f \x01ACTION waves\x01\n" * 40
    assert text_of(saved(tmp_path, "a.txt", log.encode())) == log


PIECES = st.lists(st.sampled_from(["a", "é", "語", "😀", " ", "\t", "\n", "\r\n"]), max_size=40)


@given(PIECES.map("".join), st.integers(4, 9), st.sampled_from(["utf-8", "utf-16"]))
def test_the_edges_of_blocks_change_nothing(tmp_path_factory, content, block_bytes, encoding):
    file = saved(tmp_path_factory.getbasetemp(), "blocks.txt", content.encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "_BLOCK_BYTES", block_bytes)
        assert text_of(file) == content
        assert list(text_files.read_lines(file, limit=40)) == content.splitlines(keepends=True)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b"ok\n" * 30_000 + b"caf\xe9 x", "line 30001 .* 0xe9, after 'caf'.*--encoding"),
        ("a.txt", "é".encode() * 9 + b"\xc3", "line 1 has the byte 0xc3"),
        ("a.txt.gz", gzip.compress(CLEAN.encode())[:-20], "as gzip.*download it again"),
    ],
    ids=range(3),
)
def test_an_unreadable_file_is_named_with_the_place(tmp_path, name, data, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        text_of(saved(tmp_path, name, data))


@pytest.mark.parametrize(
    ("data", "form"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0\0\r", "an image"),
        (b"header line\nsome more\0\0\5", "a binary file"),
        (b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom", "a binary file"),
        (b"\x93NUMPY\x01\0v\0" + bytes(range(256)), "a binary file"),
    ],
    ids=range(4),
)
@pytest.mark.parametrize("encoding", [None, "latin-1"])
def test_a_binary_file_is_told_from_text(tmp_path, data, form, encoding):
    file = saved(tmp_path, "a.txt", data)
    with pytest.raises(UserError, match=f"is {form}, not text"):
        text_of(file, encoding)


def test_the_advice_on_a_zero_byte_can_be_followed(tmp_path):
    file = saved(tmp_path, "a.txt", CLEAN.encode() + b"\0")
    with pytest.raises(UserError, match=r"Line 81 .*--encoding=utf-8"):
        text_of(file)
    assert text_of(file, "utf-8") == CLEAN + "\0"
