"""What is read of a folder, as which documents, and the ledger that accounts for all of it."""

import csv
import gzip
import io
import json
import re
import zipfile

import pytest
from corpora import Prepared, refusal, write_files
from hypothesis import given, settings
from hypothesis import strategies as st
from miniatures import joined, prose

LINES = prose(300)
TEXT = joined(LINES)
PNG = b"\x89PNG" + bytes(99)


def read(folder, files, *arguments, **flags):
    return Prepared(write_files(folder, files), *arguments, **{"tokenizer": "byte"} | flags)


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def as_csv(rows):
    csv.writer(buffer := io.StringIO()).writerows(rows)
    return buffer.getvalue()


def as_jsonl(records):
    return joined(map(json.dumps, records))


ALL = "train, valid and test"
POSTS = as_csv([["id", "text"], *enumerate(prose(250, seed=1))])
CATALOGUE = as_csv([["title", "url"], *([f"Book {n}", f"http://a.b/{n:099}"] for n in range(300))])


@pytest.mark.parametrize(
    "expected",
    [
        {"train": "wiki.train.tokens", "valid": "wiki.valid.tokens", "test": "wiki.test.tokens"},
        {"train": "Train.TXT", "valid": "val.txt", "test": "test"},
        {"train": "train/a.txt", "valid": "validation/a.txt", "test": "test/a.txt"},
        {"train": "train/a.md", "valid": "valid/b.md"},
        {"train": "train.md", "valid": "valid.md"},
        {"train": "TalesTrain.txt", "test": "TalesTest.txt"},
        {"train": "Tales.txt", "test": "Tales-test.txt"},
        {"train": "a.txt b.txt", "valid": "held-out.txt"},
        {"train": "my_training_set.txt", "valid": "my_dev_set.txt"},
        {"train": "train.txt train2.txt", "valid": "eval.txt"},
        {"train": "train-00000-of-00001-a1b2.txt", "test": "test-00000-of-00001-c3d4.txt"},
        {"train": "en/train/the-test.txt", "valid": "en/val/night-train.txt"},
        {"train": "train_test_split/a.txt", "test": "train_test_split/test.txt"},
        {"train": "ferry.txt night-train.txt", "valid": "valid.txt"},
        {"train": "corpus.train", "test": "corpus.test"},
        {"train": "news_train.txt", "test": "blog_test.txt"},
        {"train": "c/1.txt c/2.txt c/3.txt c/4.txt c/5.txt c/6.txt", "valid": "c/dev/a.txt"},
        {"train": "train.json", "valid": "validation.json"},
        {
            "train": "en/c4-train.00000-of-01024.json",
            "valid": "en/c4-validation.00000-of-00008.json",
        },
        {"train": "train/a.md", "valid": "val/a.md", "test": "test/a.md"},
        {"train": "eng.train", "valid": "eng.testa", "test": "eng.testb"},
        {"train": "train.txt", "test": "test_id.txt test_ood.txt", "": "vocab.txt"},
        {"train": "train_news.txt", "valid": "valid.txt", "": "vocab.txt"},
        {"train": "train_clean.txt", "valid": "valid_small.txt", "": "stats.json"},
        {ALL: "train.txt train2.txt"},
        {ALL: "2020/news/a.txt 2021/dev/a.txt 2021/news/a.txt"},
        {ALL: "1.txt 2.txt 3.txt Hold_Out_Your_Hand.txt Your_Feelings_Are_Valid.txt"},
        {ALL: "1.txt 2.txt 3.txt Love.txt Love_Test.txt"},
        {ALL: "1.txt 2.txt 3.txt The_Test.txt The_Train.txt"},
        {ALL: "ferry.txt night-train.txt the-test.txt"},
        {ALL: "data.md dev/setup.md development.md test.md training.md"},
        {ALL: "1.txt Turing_test.txt Val_Kilmer.txt"},
        {ALL: "eval.py model.py test/a.py train.py"},
        {ALL: "a.py b.py c.py d.py requirements-dev.txt requirements.txt test/input.txt"},
        {"train": "book.txt scrape.py", "valid": "valid.txt"},
        {ALL: "a.txt notes/checkpoint notes/model.json.txt requirements.txt src/b.py"},
    ],
    ids=str,
)
def test_names_tell_the_splits(tmp_path, expected):
    names = [name for names in expected.values() for name in names.split()]
    files = {name: joined(prose(9, seed=name)) for name in names}
    files |= {name: json.dumps([files[name]]) for name in names if name.endswith(".json")}
    log = read(tmp_path, files).log
    found = dict(re.findall(rf"For ({ALL}|\w+).*: (.*)", log))
    found.update(re.findall(r"not named.*()\((.*)\)", log))
    assert found.keys() == expected.keys()
    for part, names in expected.items():
        assert found[part].startswith(", ".join(names.split()[:5]))
        assert found[part].count(", ") == len(names.split()[:5]) - 1


@pytest.mark.parametrize(
    ("name", "content", "why"),
    [
        (".notes.txt", "x", "1 bytes: a hidden file"),
        (".git/config", "x", "unopened: a hidden folder"),
        ("cover.png", PNG, "103 bytes: an image"),
        ("README.md", "x", "1 bytes: a README or licence"),
        ("LICENSE", "x" * 40_000, "40,000 bytes: a README or licence"),
        ("run/model.json", '{"format_version": 3}', "unopened: a model's folder"),
        ("run/checkpoint", 'model_checkpoint_path: "a"', "unopened: a model's folder"),
        ("summary.json", "DLLL {}", "7 bytes: a run's report"),
        ("index.csv", "a,b", "3 bytes: tables beside plain text"),
        ("book.json", "{}", "2 bytes: JSON beside plain text"),
        ("book.txt.gz", gzip.compress(TEXT.encode()), "a packed copy"),
        ("old.zip", zipped({"books/book.txt": TEXT}), "a packed copy"),
        ("book.pdf", b"%PDF-" * 9999, "a PDF file"),
    ],
    ids=lambda value: value if len(value) < 20 and isinstance(value, str) else "",
)
def test_what_is_no_text_is_left_out_by_name(tmp_path, name, content, why):
    corpus = read(tmp_path, {"book.txt": TEXT, name: content})
    assert sorted(corpus.lines()) == sorted(LINES)
    assert f"{why} ({name.split('/')[0]}" in corpus.log


def test_a_scrap_with_a_splits_name_is_text_like_the_rest(tmp_path):
    corpus = read(tmp_path, {"book.txt": TEXT, "test.txt": "test", "...And Valid.txt": "a song"})
    assert f"For {ALL}" in corpus.log and {"test", "a song"} <= set(corpus.lines())


def test_a_small_valid_file_is_held_out(tmp_path):
    assert read(tmp_path, {"book.txt": TEXT, "valid.txt": "a song\n"}).lines("valid") == ["a song"]


@pytest.mark.parametrize("names", ["Ann.txt Bob.txt Val.txt", "dev/a.log general/a.log fun/a.log"])
def test_a_person_or_a_topic_with_much_of_the_text_gets_a_question(tmp_path, names):
    files = {name: joined(prose(99, seed=name)) for name in names.split()}
    assert "could be the valid split" in refusal(write_files(tmp_path, files), "--files=*.*")
    assert f"For {ALL}" in read(tmp_path, {}, "--files=*").log


def test_titles_with_the_words_of_splits_are_titles(tmp_path):
    names = ["Training plan.txt", "Evaluation report.txt", "Test results.txt"]
    assert f"For {ALL}" in read(tmp_path, {x: joined(prose(99, seed=x)) for x in names}).log


def test_a_short_article_has_its_text_where_the_others_do(tmp_path):
    articles = [{"title": "A title", "body": line} for line in LINES[:30]]
    articles[9] = {"title": LINES[40], "body": "Video"}
    corpus = read(tmp_path, {f"{n}.json": json.dumps(a) for n, a in enumerate(articles)})
    assert sorted(corpus.lines()) == sorted(article["body"] for article in articles)


def test_a_title_that_starts_with_license_is_text(tmp_path):
    assert "a story" in read(tmp_path, {"a.txt": TEXT, "License to Wed.txt": "a story"}).lines()


def test_a_table_beside_a_note_is_the_corpus(tmp_path):
    files = {"posts.csv": as_csv([["id", "text"], *enumerate(LINES)]), "note.txt": "from a forum"}
    corpus = read(tmp_path, files)
    assert sorted(corpus.lines()) == sorted(LINES) and "plain text beside tables" in corpus.log
    assert "from a forum" in Prepared(tmp_path, files="*", text_field="text").lines()


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"train.txt": TEXT[:999], "valid.txt": "held out", "more.txt": TEXT}, "not named"),
        ({"notes.txt": TEXT[:999], "license-plates.txt": TEXT * 5}, "a README or licence"),
        ({"notes.txt": TEXT[:999], "README.md": TEXT}, "a README or licence"),
        ({"notes.txt": TEXT[:999], "thesis.pdf": b"%PDF-" * 9999}, "a PDF file"),
        ({"a.txt": TEXT, "meta.csv": CATALOGUE}, "plain text beside tables"),
        ({"a.txt.gz": gzip.compress(TEXT.encode()), "a.csv": POSTS}, "plain text beside tables"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_leaving_most_of_the_text_out_needs_the_users_word(tmp_path, files, why):
    message = refusal(write_files(tmp_path, files))
    assert f"left out as {why}" in message and "--files='*'" in message
    lines = Prepared(tmp_path, files="*", tokenizer="byte").lines()
    assert (LINES[-1] in lines) == (why != "a PDF file")


def test_tables_with_their_text_in_different_columns_need_the_users_word(tmp_path):
    write_files(tmp_path, {"posts.csv": POSTS, "users.csv": "id,bio\n1,I like long walks\n"})
    assert re.search("in 'text', and .*users.csv in 'bio'.*--files", refusal(tmp_path))
    assert "--files" in refusal(tmp_path, text_field="text")
    assert "I like long walks" in Prepared(tmp_path, files="*", tokenizer="byte").lines()
    assert len(Prepared(tmp_path, files="posts.csv", tokenizer="byte").lines()) == 250


def test_records_within_one_object_are_documents(tmp_path):
    songs = [{"title": "Silence"}, *({"title": "A", "lyrics": line} for line in LINES)]
    write_files(tmp_path, {"a.json": json.dumps({"artist": "Us", "songs": songs})})
    assert "--text_field='songs.lyrics'" in refusal(tmp_path)
    corpus = Prepared(tmp_path, text_field="songs.lyrics", tokenizer="byte")
    assert sorted(corpus.documents()) == sorted(f"{line}\n" for line in LINES)


def test_files_chooses_and_is_remembered(tmp_path):
    files = {"src/a.py": TEXT, "b.c": "int b;", "big.txt": TEXT * 3}
    corpus = read(tmp_path, files, "--files=*.py", "--files=*.c")
    assert sorted(corpus.lines()) == sorted([*LINES, "int b;"])
    assert "not among --files (big.txt)" in corpus.log and Prepared(tmp_path).ids == corpus.ids


def test_an_archive_is_read_as_its_folder(tmp_path):
    names = ["README.md", "wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"]
    write_files(tmp_path, {"in/wiki.zip": zipped({f"wiki/{name}": name for name in names})})
    for path in ("in/wiki.zip", "in"):
        assert Prepared(tmp_path / path, tokenizer="byte").lines() == names[1:]


def test_links_to_folders_are_followed_once(tmp_path):
    write_files(tmp_path, {"corpus/a/1.txt": TEXT, "elsewhere/2.txt": "linked\n"})
    links = {"b": "elsewhere", "c": "elsewhere", "0": "corpus/a", "up": ".", "gone": "nowhere"}
    for name, target in links.items():
        (tmp_path / "corpus" / name).symlink_to(tmp_path / target)
    corpus = Prepared(tmp_path / "corpus", tokenizer="byte")
    assert sorted(corpus.lines()) == sorted([*LINES, "linked"])
    assert "a/1.txt, b/2.txt" in corpus.log and "a broken link" in corpus.log


POEMS = [joined(LINES[n : n + 3]) for n in range(0, 300, 3)]


@pytest.mark.parametrize("tokenizer", ["word", "char", "byte", "bpe"])
def test_poems_are_the_same_documents_in_every_form(tmp_path, tokenizer):
    forms = [
        ({f"{n:03}.txt": poem.rstrip() for n, poem in enumerate(POEMS)}, {}),
        ({"a.jsonl": as_jsonl({"text": poem} for poem in POEMS)}, {}),
        ({"a.json": json.dumps([{"text": poem} for poem in POEMS], indent=1)}, {}),
        ({"a.txt": "\n \n".join(POEMS)}, {"documents": "paragraphs"}),
    ]
    first, *others = (
        read(tmp_path / str(n), files, tokenizer=tokenizer, **flags)
        for n, (files, flags) in enumerate(forms)
    )
    assert all(other.ids == first.ids for other in others)
    documents = first.documents()
    assert len(set(documents)) == len(POEMS) and documents[:9] != POEMS[:9]
    assert all(text in POEMS or "<unk>" in text for text in documents)
    assert not first.vocabulary.lines_are_documents


def test_several_fields_are_joined_and_remembered(tmp_path):
    records = as_jsonl({"prompt": f"Q{n}", "completion": line} for n, line in enumerate(LINES))
    corpus = read(tmp_path, {"a.jsonl": records}, "--text_field=prompt", "--text_field=completion")
    expected = [[f"Q{n}", *line.split()] for n, line in enumerate(LINES)]
    assert sorted(map(str.split, corpus.documents())) == sorted(expected)
    assert Prepared(tmp_path).ids == corpus.ids


def test_a_chat_is_one_document(tmp_path):
    def chat(line):
        return [{"role": "user", "content": line}, {"role": "assistant", "content": "Yes."}]

    documents = read(
        tmp_path, {"a.jsonl": as_jsonl({"messages": chat(x)} for x in LINES)}
    ).documents()
    assert len(documents) == 300
    assert all(re.fullmatch(r"(?s)user\W+.*assistant\W+Yes.\n", text) for text in documents)


def test_a_page_with_a_table_in_it_is_text(tmp_path):
    page = f"# Fields\n\n| body | text |\n|---|---|\n| a | b |\n\n{TEXT}"
    assert sorted(read(tmp_path, {"a.md": page}).lines()) == sorted(page.splitlines())


_FOLDERS = st.sampled_from(["", "", "a/", "a/b/", "train/", "valid/", "test/", ".old/"])
_STEMS = st.sampled_from(["x", "y", "train", "valid", "test", "README", ".x", "x-test"])
_FORMS = st.sampled_from([".txt", ".txt", ".md", ".py", "", ".csv", ".jsonl", ".png", ".txt.gz"])


@settings(max_examples=50)
@given(
    st.dictionaries(st.tuples(_FOLDERS, _STEMS, _FORMS), st.integers(0, 40), max_size=4),
    st.sampled_from([{}, {}, {"files": "*"}, {"documents": "lines"}, {"documents": "paragraphs"}]),
)
def test_every_piece_is_in_one_split_or_in_the_ledger(tmp_path_factory, counts, flags):
    folder, files, pieces, sizes = tmp_path_factory.mktemp("ledger"), {}, {}, {}
    for (parent, stem, form), count in ({("", "book", ".txt"): 99} | counts).items():
        name = parent + stem + (form or "_")
        pieces[name] = lines = prose(count + 1, seed=name)
        text = {
            ".csv": as_csv([["id", "text"], *enumerate(lines)]),
            ".jsonl": as_jsonl([{"text": None}, *({"text": line, "n": 1} for line in lines)]),
        }.get(form, joined(lines).replace(".\nb", ".\n\nb"))
        files[name] = {".png": PNG, ".txt.gz": gzip.compress(text.encode())}.get(form, text)
        sizes[name] = len(text)
    write_files(folder, files)
    try:
        corpus = Prepared(folder, tokenizer="byte", **flags)
    except AssertionError as refused:
        assert "--files" in str(refused) and "files" not in flags
        return
    found, used = [line for line in corpus.lines() if line], set()
    assert len(found) == len(set(found))
    left_out = ", ".join(re.findall(r"Left out.*\((.*)\)", corpus.log)).split(", ")
    for name, lines in pieces.items():
        if name in left_out or name.startswith(".old/"):
            assert not set(lines) & set(found)
        else:
            assert set(lines) <= set(found)
            used.add(name)
    assert len(found) == sum(len(pieces[name]) for name in used)

    def numbers(pattern):
        return [int(n.replace(",", "")) for n in re.findall(pattern, corpus.log)]

    [total], [was_read] = numbers(r"Found ([\d,]+)"), numbers(r"read ([\d,]+)")
    assert total == was_read + sum(numbers(r"Left out, ([\d,]+)"))
    opened = [name for name in files if not name.startswith(".old/")]
    assert total == sum(sizes[name] if name in used else len(files[name]) for name in opened)
