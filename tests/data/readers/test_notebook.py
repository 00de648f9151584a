"""The text of a Jupyter notebook is the source of its cells."""

import base64
import json
import random

import pytest
from corpora import documents

from transformer_xl.system.errors import UserError

PICTURE = base64.b64encode(random.Random(0).randbytes(3000)).decode()
CELLS = [
    {"cell_type": "markdown", "source": ["# A plot\n", "of something"]},
    {"cell_type": "code", "source": [], "outputs": []},
    {"cell_type": "code", "source": "plot(x)\n", "outputs": [{"data": {"image/png": PICTURE}}]},
]


def test_outputs_and_empty_cells_are_left_out(save):
    path = save("a.ipynb", json.dumps({"cells": CELLS, "nbformat": 4}, indent=1))
    assert documents(path) == ["# A plot\nof something\n\nplot(x)"]


def test_a_picture_that_was_pasted_into_a_cell_is_left_out(save):
    cell = {"cell_type": "markdown", "source": f"See ![it](data:image/png;base64,{PICTURE})."}
    path = save("a.ipynb", json.dumps({"cells": [cell]}))
    assert documents(path) == ["See ![it](data:image/png;base64,)."]


def test_version_3_of_the_format_is_read(save):
    notebook = {"worksheets": [{"cells": [{"cell_type": "code", "input": ["x = 1\n", "x"]}]}]}
    assert documents(save("a.ipynb", json.dumps(notebook))) == ["x = 1\nx"]


@pytest.mark.parametrize(
    "content", [json.dumps({"cells": CELLS})[:-40], "[1]", '{"cells": [{"source": 3}]}', "{}"]
)
def test_a_damaged_notebook_is_named(save, content):
    with pytest.raises(UserError, match=r"a\.ipynb is damaged or is not a Jupyter notebook"):
        documents(save("a.ipynb", content))
