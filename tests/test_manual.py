"""The README and the manual: their examples give what they promise, and what they name exists.

Each page is followed in an empty folder, with small versions of the files that its reader brings.
"""

import csv
import importlib
import json
import math
import pkgutil
import random
import re
import shutil
from pathlib import Path

import miniatures
import numpy as np
import pytest
import their_models
from manual_pages import DOCS, PAGES, Session, blocks_of, examples_of, prose_of
from support import ROOT, info_json, read_checkpoint, reported, run_here, shared
from tiny_models import WIKITEXT, json_lines, subwords, write_model

from transformer_xl import cli, lamb
from transformer_xl.config.fields import Settings
from transformer_xl.data.readers import registry
from transformer_xl.nn import fused_ops
from transformer_xl.nn.dropout import Dropout

GUIDES = DOCS / "guides"
REFERENCE = DOCS / "reference"
LINES = miniatures.prose(300)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


# What the pages name.


def anchors_of(page):
    """Returns the anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """Yields the file and the anchor of each link within the repository."""
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in links_of(page):
        assert file.exists()
        assert not anchor or anchor in anchors_of(file), file


def test_the_index_links_to_every_page():
    index = DOCS / "README.md"
    linked = {file for file, _ in links_of(index)}
    assert set(DOCS.rglob("*.md")) - linked == {index}


def test_paths_in_the_repository_exist():
    pages = [page for page in PAGES if page.name != "CHANGELOG.md"]  # That names removed files.
    pattern = r"(?<![\w/])(?:tf|tests|benchmarks|examples|docs)/[\w/]+\.(?:py|sh|txt|md)\b"
    paths = {path for page in pages for path in re.findall(pattern, page.read_text("utf-8"))}
    missing = {path for path in paths if not (ROOT / path).exists()}
    assert missing == {"tf/data/readers/subtitles.py"}  # The reader of extending.md writes it.


OTHER_FLAGS = {
    *("help", "helpfull", "flagfile"),  # Every command has these.
    *("mirror", "archive", "noverify"),  # getdata.sh
    *("cpus", "mpi", "pty", "model_args", "logdir"),  # docker, srun, lm-eval and TensorBoard
}


@pytest.mark.parametrize("folder", [DOCS, GUIDES, REFERENCE], ids=name_of)
def test_flags_exist(folder):
    for module in pkgutil.iter_modules(cli.__path__):  # Some commands declare flags of their own.
        importlib.import_module(f"{cli.__name__}.{module.name}")
    flags = {name for group in Settings.__subclasses__() for name in group.flags()}
    known = flags | {f"no{name}" for name in flags} | OTHER_FLAGS
    for page in set(folder.glob("*.md")) - {DOCS / "performance.md", DOCS / "recipes.md"}:
        assert set(re.findall(r"(?<![\w-])--([a-z]\w+)", prose_of(page))) - known == set(), page


def test_the_rules_for_splits_are_ten_sentences():
    section = prose_of(REFERENCE / "corpus.md").partition("## Splits\n")[2].partition("\n#")[0]
    rules = re.split(r"^\d+\. ", section, flags=re.MULTILINE)[1:]
    assert [len(re.findall(r"\.\s", rule)) for rule in rules] == [1] * 10


# What the reader brings.


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The empty folder in which the reader works."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return tmp_path


@pytest.fixture
def my_model(folder):
    """The model of subwords that a page takes for granted. Its weights are random."""
    return write_model(folder / "my-model", subwords(), n_layer=1, cutoffs=(), div_val=1)


def write_lines(name, lines):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(miniatures.joined(lines), "utf-8")


def write_subtitles(name, spoken):
    cues = [f"{number}\n00:00:01,000 --> 00:00:02,000\n{line}\n" for number, line in spoken]
    write_lines(name, cues)


def write_published_model():
    """A folder of the hub's name is imported in place of the hub's model."""
    source = Path("transfo-xl/transfo-xl-wt103")
    write_lines(source / "config.json", [json.dumps(their_models.CONFIG)])
    write_lines(source / "vocab.txt", WIKITEXT.tokens)
    weights = their_models.with_tied_names(their_models.their_weights())
    their_models.torch_save(weights, source / "pytorch_model.bin", archive=True)


def read_rows(name):
    with Path(name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def json_of(result):
    [printed] = json_lines(result.stdout)
    return printed


def evaluation_loss(result):
    """Returns the loss in NVIDIA's line of an evaluation, which has two decimals."""
    return float(re.search(r"tensorflow:\| loss ([\d.]+)", result.stderr)[1])


# The README, the tutorial and the guides.


@pytest.mark.slow
def test_the_readme(my_model):
    write_published_model()
    page = ROOT / "README.md"
    in_a_guide = re.compile("run_wt103_base.sh|transformer-xl (train|generate)")
    leave_out = [example for example in examples_of(page) if in_a_guide.search(example[1])]
    session = Session().follow(page, leave_out)

    words = [entry["word"] for entry in json_of(session.result("score"))["per_word"]]
    assert " ".join(words).strip() == "The horse raced past the barn fell."
    assert 1 < float(session.printed.splitlines()[0]) < math.inf


@pytest.mark.slow
def test_the_tutorial(folder):
    session = Session(eval_interval=20, final_validation=True).follow(DOCS / "tutorial.md")

    assert "xz" in session.result("transformer-xl train").stderr
    [facts] = info_json("demo/model")
    assert evaluation_loss(session.result("eval")) < math.log(facts["vocab_size"])
    assert re.match(r'The "for" statement.*\w', session.result("generate").stdout, re.DOTALL)
    for score in map(json_of, session.results("transformer-xl score")):
        assert score["perplexity"] == pytest.approx(
            math.exp(-score["log_prob"] / score["tokens"]), rel=1e-4
        )


@pytest.mark.slow
def test_the_guide_to_wikitext_103(folder):
    miniatures.write_miniature("wt103", "data/wikitext-103")
    session = Session(warmup_steps=4).follow(GUIDES / "wikitext-103.md")

    assert len(list(Path("data/wikitext-103/tfrecords").glob("*.tfrecords"))) == 3
    assert "INFO:tensorflow:step 40 | " in session.result("train 8").stderr
    evaluation = session.result("run_wt103_base.sh eval")
    assert "mem_len 640" in evaluation.stderr
    [facts] = info_json("tf/LM-TFM")
    assert evaluation_loss(evaluation) < math.log(facts["vocab_size"])  # It has learnt.
    assert len(list(Path("results").glob("inference_bs16_*.json"))) == 2
    assert re.match(r"The game.*\w", session.result("generate").stdout, re.DOTALL)


@pytest.mark.slow
def test_the_guide_to_moving_from_nvidias_release(folder):
    shutil.copytree(shared("reference/corpus"), "data/wikitext-103")
    shutil.copytree(shared("reference/base_like"), "nvidia-model")
    Path("nvidia-model/corpus-info.json").replace("data/wikitext-103/corpus-info.json")
    own_size = dict.fromkeys(["n_layer", "d_model", "d_embed", "n_head", "d_head", "d_inner"])
    session = Session(train_steps=602, **own_size).follow(GUIDES / "from-nvidia.md")

    # NVIDIA's release scored this checkpoint at 7.03, in batches and a context of another shape.
    assert evaluation_loss(session.result("--do_eval=True")) == pytest.approx(7.03, abs=0.15)
    assert re.match(r"The game.*\w", session.result("generate").stdout, re.DOTALL)
    assert list(reported("summary.json", "train_loss")) == [602]
    assert read_checkpoint("nvidia-model")["global_step"] == 602


@pytest.mark.slow
def test_the_guide_to_your_own_text(folder):
    write_lines("my-texts/first.txt", LINES[:150])
    write_lines("my-texts/second.txt", LINES[150:])
    write_lines("chat.csv", ["thread,message", *(f"{i // 10},{s}" for i, s in enumerate(LINES))])
    for film in range(10):
        write_subtitles(f"subtitles/{film}.srt", enumerate(LINES[film::10], start=1))
    session = Session().follow(GUIDES / "your-own-text.md")

    assert "Read 2 files" in session.result("preview", "my-texts").stdout
    assert "30 documents" in session.result("preview", "chat.csv").stdout
    assert re.match(r"Once.*\w", session.result("generate").stdout, re.DOTALL)
    [facts] = info_json("my-model")
    assert evaluation_loss(session.result("eval")) < math.log(facts["vocab_size"])
    assert facts["changed_at"]["minutes"] == 40 < facts["updates"]

    [documents] = Path("film-model/documents").glob("*.jsonl")
    assert LINES[0] in documents.read_text("utf-8")
    assert "-->" not in documents.read_text("utf-8")
    assert 0 < float(session.printed.splitlines()[0]) < 8


@pytest.mark.slow
def test_the_guide_to_token_ids(folder):
    generator = random.Random(0)
    genes = ["".join(generator.choices("ACGT", k=200)) for _ in range(50)]
    write_lines("genes.fasta", [f">gene {number}\n{gene}" for number, gene in enumerate(genes)])
    session = Session().follow(GUIDES / "token-ids.md")

    events = set(Path("tunes.txt").read_text("utf-8").split())
    samples = session.result("generate", "tunes").stdout.split("---\n")
    assert len(samples) == 3
    assert {"C4:2", "E4:1"} < set("".join(samples).split()) <= events

    assert session.variables["continuation"]
    assert set(session.variables["continuation"]) <= set(range(128))
    assert session.printed.splitlines()[1].startswith("((60, -")
    assert set(json_of(session.result("generate", "chords"))["ids"]) <= set(range(128))
    assert "50 documents" in session.result("preview").stdout


@pytest.mark.slow
def test_the_guide_to_a_sweep(folder, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    miniatures.write_miniature("wt2", "data/wikitext-2")
    session = Session(warmup_steps=4, eval_interval=20).follow(GUIDES / "sweep.md")

    table = session.result("info").stdout
    differing_flags = re.findall(r"^--.*", table, re.MULTILINE)
    assert ["--learning_rate", "0.002", "0.0005"] in map(str.split, differing_flags)
    assert "different text" not in table
    assert Path("loss.png").stat().st_size and Path("memory.png").stat().st_size

    variables = session.variables
    curve = dict(zip(variables["lengths"], variables["perplexities"], strict=True))
    assert len(set(curve.values())) == len(curve)
    assert json_of(session.result("eval ", "--json"))["perplexity"] == pytest.approx(curve[16])


@pytest.mark.slow
def test_the_guide_to_surprisal(my_model):
    session = Session().follow(GUIDES / "surprisal.md")
    model = session.variables["model"]
    expected = model.score("The horse raced past the barn fell.", per_word=True).per_word[:7]
    surprisals = pytest.approx([word.surprisal for word in expected], abs=1e-3)

    rows = [row for row in read_rows("words.csv") if row["condition"] == "ambiguous"]
    assert [row["word"] for row in rows] == [word.word for word in expected]
    assert [float(row["surprisal"]) for row in rows] == surprisals

    rows = read_rows("surprisals.csv")
    assert [row["ms"] for row in rows] == [row["ms"] for row in read_rows("reading_times.csv")]
    for_each_subject = [float(row["surprisal"]) for row in rows]
    assert for_each_subject == pytest.approx(surprisals.expected[:3] * 2, abs=1e-3)

    assert re.match(r"[012] of 2 pairs are right\n", session.printed)
    context, whole = model.score(
        ["The keys to the cabinet", "The keys to the cabinet are"], end_of_line=False
    )
    are = session.variables["scores"][0]
    assert are.log_prob == pytest.approx(whole.log_prob - context.log_prob, abs=1e-3)


@pytest.mark.slow
def test_the_guide_to_fine_tuning(my_model):
    write_lines("letters.txt", LINES)
    session = Session().follow(GUIDES / "fine-tuning.md")

    parent, tuned = map(json_of, session.results("eval"))
    assert tuned["tokens"] == parent["tokens"]
    assert tuned["bits_per_byte"] < parent["bits_per_byte"]
    [tokens_held_out] = re.findall(r", test (\d+) ", session.result("xl train").stderr)
    assert tuned["tokens"] == pytest.approx(int(tokens_held_out), abs=2)
    assert re.match(r"Dear.*\w", session.result("generate").stdout, re.DOTALL)


@pytest.mark.slow
def test_the_guide_to_a_web_page(my_model):
    session = Session().follow(GUIDES / "web-page.md")

    assert Path("my-site/index.html").exists()
    from_script = session.result("generate.py").stdout
    assert len(from_script) > len("Once\n")
    assert from_script == session.result("transformer-xl generate").stdout


@pytest.mark.slow
def test_the_guide_to_many_gpus(folder, capfd):
    write_lines("book.txt", LINES)
    Session(ranks=2, train_steps=4).follow(GUIDES / "many-gpus.md")

    assert re.search(r"Backend: .*, 2 x CPU", capfd.readouterr().err)
    [facts] = info_json("big-model")
    assert facts["updates"] == 4


def test_every_guide_has_a_test():
    tests = Path(__file__).read_text("utf-8")
    assert [page for page in GUIDES.iterdir() if f'GUIDES / "{page.name}"' not in tests] == []


# The reference.


def test_the_reference_of_the_corpus(folder):
    write_lines("book.txt", LINES)
    Session().follow(REFERENCE / "corpus.md")

    splits = [Path(f"book-splits/{split}.txt") for split in ("train", "valid", "test")]
    lines = [line for split in splits for line in split.read_text("utf-8").splitlines()]
    assert sorted(filter(None, lines)) == sorted(LINES)
    info = json.loads(Path("book.txt.prepared/corpus-info.json").read_bytes())
    assert info["vocab_size"] == pytest.approx(len(set(miniatures.joined(LINES))), abs=2)


@pytest.mark.slow
def test_the_reference_of_inference(my_model):
    write_lines("posts.csv", ["id,text", *(f"{i},{line}" for i, line in enumerate(LINES[:3]))])
    write_lines("held-out.txt", LINES[:3])
    page = REFERENCE / "inference.md"
    needs_a_corpus = [example for example in examples_of(page) if "--eval_split" in example[1]]
    session = Session().follow(page, leave_out=needs_a_corpus)

    score = json_of(session.result("--per_word"))
    bits = sum(word["surprisal"] for word in score["per_word"])
    assert bits == pytest.approx(-score["log_prob"] / math.log(2), abs=1e-3)
    assert [row["text"] for row in read_rows("scored.csv") if row["log_prob"]] == LINES[:3]
    assert session.result("generate").stdout.startswith("The game")
    assert list(json_of(session.result("eval"))) == [
        "loss",
        "perplexity",
        "bits_per_byte",
        "tokens",
    ]


@pytest.mark.slow
def test_the_reference_of_the_api(my_model):
    variables = Session().follow(REFERENCE / "api.md").variables
    context = "The game began in 2010. It was released in"
    expected = variables["model"].score(" Japan", context=context, end_of_line=False)
    assert variables["japan"].log_prob == pytest.approx(expected.log_prob, abs=1e-3)


@pytest.mark.slow
def test_the_reference_of_import_and_export(my_model):
    write_published_model()
    page = REFERENCE / "import-export.md"
    # tests/test_api.py runs the examples of the SavedModel.
    Session().follow(page, leave_out=[pair for pair in examples_of(page) if "served" in pair[1]])

    assert info_json("wt103")[0]["vocab_size"] == their_models.CONFIG["vocab_size"]
    assert info_json("shared-model")[0]["parameters"] == info_json("my-model")[0]["parameters"]


# The examples of how to extend the code. Each is run inside the module that it belongs to.


def extension(containing, module_variables):
    """Runs the example that contains a text among `module_variables`, and returns all of them."""
    blocks = blocks_of(DOCS / "contributing" / "extending.md")
    [source] = [source for _, source in blocks if containing in source]
    variables = dict(module_variables)
    exec(source, variables)
    return variables


def test_the_example_of_an_optimizer_keeps_a_velocity():
    momentum = extension("class Momentum", vars(lamb))["Momentum"]()
    moments = [0.0]
    for gradient in (1.0, 2.0):
        moments = momentum.update_moments(gradient, moments)
    assert momentum.direction(moments, step=2) == pytest.approx(2.9)


def test_the_example_of_a_reader_reads_only_the_spoken_lines(folder, monkeypatch):
    read = extension("def read", {"__package__": registry.__package__})["read"]
    subtitles = registry.FileFormat("subtitles", (".srt",), read)
    monkeypatch.setattr(registry, "FORMATS", [*registry.FORMATS, subtitles])
    write_subtitles("film.srt", enumerate(LINES, start=1))

    run_here("preview", "--data_dir=film.srt", "--output=splits")
    splits = [file.read_text("utf-8") for file in Path("splits").glob("*.txt")]
    assert sorted(filter(None, "\n".join(splits).splitlines())) == sorted(LINES)


def test_the_example_of_an_activation_computes_silu():
    silu = extension("class _Silu", vars(fused_ops))["_Silu"]()
    x = np.float32([[-1, 0, 2]])
    result = silu(x - 1, np.ones(3, np.float32), dropout=Dropout())
    np.testing.assert_allclose(result, x / (1 + np.exp(-x)), atol=1e-6)
