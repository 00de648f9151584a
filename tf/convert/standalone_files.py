"""Writes the files with which an ONNX export runs by itself. Their sources are in standalone/.

README.md           what the model is, and how to run it
generate.py         continues a prompt, with the libraries in requirements.txt
index.html          does that in a browser, and shows each token's surprisal
text_rules.json     data for both of them
"""

import json
import re
import string
from pathlib import Path

from ..config import VERSION
from ..inference.text_model import TextModel
from ..nn.weight_specs import count_parameters
from ..system.files import write_text
from ..tokenization import wikitext
from .model_card import describe_model, example_prompt, layer_count, token_name
from .new_model import NewModel
from .text_rules import splits_punctuation, text_rules

SOURCES = Path(__file__).with_name("standalone")

_LOCAL_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(.+)";\n', re.MULTILINE)
_EXPORT_KEYWORD = re.compile(r"^export ", re.MULTILINE)


def write_standalone_files(
    model: NewModel, text_model: TextModel, folder: Path, *, int8: bool
) -> None:
    """Adds the README, the script and the web page to a `folder` that holds ONNX graphs."""
    vocabulary = text_model.vocabulary
    files = {
        "README.md": _readme(model, int8=int8),
        "generate.py": _source("generate_script.py"),
        "requirements.txt": _requirements(has_subwords=vocabulary.kind == "bpe"),
        "index.html": _page(model),
        "text_rules.json": json.dumps(text_rules(text_model), separators=(",", ":")),
    }
    if splits_punctuation(vocabulary):
        files["wikitext.py"] = Path(wikitext.__file__).read_text(encoding="utf-8")
    for name, content in files.items():
        write_text(folder / name, content)


def _source(name: str) -> str:
    return (SOURCES / name).read_text(encoding="utf-8")


def _readme(model: NewModel, *, int8: bool) -> str:
    template = string.Template(_source("readme_template.md"))
    return template.substitute(
        about=describe_model(model),
        precision="8-bit integers" if int8 else "float32",
        prompt=example_prompt(model.vocabulary),
        version=VERSION,
    )


def _requirements(*, has_subwords: bool) -> str:
    lines = _source("script_requirements.txt").splitlines(keepends=True)
    return "".join(line for line in lines if has_subwords or not line.startswith("tokenizers"))


def _page(model: NewModel) -> str:
    """Returns index.html as one file, with its style sheet and its scripts inside it.

    A browser runs a separate module only if the server gives it the right media type, which
    Python's server on Windows often does not. And from a file it runs no separate module at all.
    """
    config = model.description.model
    summary = (
        f"{_rounded(count_parameters(config))} parameters · {layer_count(model)} ·"
        f" {config.vocab_size:,} {token_name(model.vocabulary)}"
    )
    style = _source("page.css")
    script = _with_imports_inlined("page.js", already_inlined=set())
    replacements = {
        "<!-- summary -->": summary,
        '<link rel="stylesheet" href="page.css">': f"<style>\n{style}</style>",
        '<script type="module" src="page.js">': f'<script type="module">\n{script}',
    }
    page = _source("index.html")
    for old, new in replacements.items():
        page = page.replace(old, new)
    return page


def _rounded(count: int) -> str:
    return f"{count / 1e6:,.1f}M" if count >= 1e6 else f"{count:,}"


def _with_imports_inlined(module: str, already_inlined: set[str]) -> str:
    """Returns a module's source, with the source of each module that it imports in their place."""
    if module in already_inlined:
        return ""
    already_inlined.add(module)
    source = _EXPORT_KEYWORD.sub("", _source(module))
    inlined = _LOCAL_IMPORT.sub(
        lambda line: _with_imports_inlined(line[1], already_inlined), source
    )
    return f"{inlined}\n"
