"""The scripts in examples/ run, at a tiny size."""

import itertools
import re
import runpy

import matplotlib.image
import pytest
import tiny
from support import ROOT, shared

pytestmark = pytest.mark.slow


@pytest.fixture
def start_of_wikitext_2(tmp_path):
    folder = tmp_path / "wikitext-2"
    folder.mkdir()
    for split, lines in {"train": 200, "valid": 20, "test": 20}.items():
        name = f"wiki.{split}.tokens"
        with shared(f"corpora/wikitext-2/{name}").open("rb") as file:
            (folder / name).write_bytes(b"".join(itertools.islice(file, lines)))
    return folder


def test_the_wikitext_2_experiment_prints_its_results_and_saves_its_plots(
    start_of_wikitext_2, tmp_path, capsys
):
    example = runpy.run_path(str(ROOT / "examples" / "wikitext2_experiment.py"))
    output = tmp_path / "output"
    small = tiny.ARCHITECTURE | {"train_batch_size": 4, "warmup_steps": 2, "jit_optimizer": False}
    example["run_experiment"](start_of_wikitext_2, output, steps=8, **small)

    printed = capsys.readouterr().out
    assert len(set(re.findall(r"validation perplexity ([\d.]+)", printed))) == 2
    assert len(re.findall(r"test perplexity ([\d.]+)", printed)) == len(example["MEMORY_LENGTHS"])
    for plot in ("validation", "memory", "attention"):
        assert matplotlib.image.imread(output / f"{plot}.png").std() > 0
