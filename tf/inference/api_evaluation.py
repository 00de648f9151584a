"""`Model.evaluate`: the steps of the `eval` command, for a model that is already loaded."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..config.command_settings import EvalSettings
from ..config.corpus_options import CorpusConfig
from ..config.model_options import ContextConfig
from ..data.saved_documents import save_documents
from ..system.errors import UserError
from ..vocabulary import Vocabulary
from . import evaluation
from .api_arguments import TextArguments, checked_path
from .evaluation import Evaluation
from .evaluation_data import EvaluationData, find_evaluation_data, whole_text_data
from .text_model import TextModel

_LONGEST_FILE_NAME = 4096


class _InputFile(NamedTuple):
    path: Path
    name: str  # For messages.
    flags: Mapping[str, Any]  # Those that say how to read it.


def evaluate_model(
    model: TextModel, text: Any, settings: EvalSettings, context: ContextConfig
) -> Evaluation:
    """Evaluates `text`, or if that is None, the split that `settings` name."""
    data = _data_to_evaluate(text, settings, model.vocabulary)
    context = data.fastest_context(settings, context)
    batches = data.batches(settings, context.tgt_len)
    evaluation.require_memory_to_evaluate(model.backend, context, batches.batch_size)
    with evaluation.explaining_out_of_memory(model.backend):
        scorer = evaluation.with_cache_if_asked(
            settings,
            data,
            lambda batch_size: model.runner(batch_size, context),
            batches.batch_size,
            context.tgt_len,
        )
        return evaluation.evaluate_batches(scorer, batches).averaged()


def _data_to_evaluate(text: Any, settings: EvalSettings, vocabulary: Vocabulary) -> EvaluationData:
    if text is None:
        return find_evaluation_data(settings, vocabulary)
    with _as_file(text, vocabulary) as file:
        settings = dataclasses.replace(settings, corpus=CorpusConfig(**file.flags))
        data_dir = settings.given.get("data_dir", "")
        return whole_text_data(settings, file.path, vocabulary, data_dir, file.name)


@contextlib.contextmanager
def _as_file(text: Any, vocabulary: Vocabulary) -> Iterator[_InputFile]:
    """Gives a text from Python as a file, so that it is read by the same code as `eval --input`."""
    if isinstance(text, os.PathLike):
        path = checked_path(text, "text")
        yield _InputFile(Path(path), path, {})
        return

    with tempfile.TemporaryDirectory() as folder:
        if isinstance(text, str):
            _refuse_a_file_name(text)
            file = Path(folder, "text.txt")
            file.write_bytes(text.encode(errors="replace"))
            yield _InputFile(file, "the text", {"encoding": "utf-8", "plain_text": True})
        elif np.iterable(text):
            documents = [text] if TextArguments(vocabulary).is_single(text) else text
            yield _InputFile(save_documents(documents, Path(folder)), "the documents", {})
        else:
            raise UserError(
                f"text must be a string, an iterable of documents or a path, not {text!r:.40}."
            )


def _refuse_a_file_name(text: str) -> None:
    """`train` takes a string for a path, so a caller may well mean one here too."""
    if len(text) < _LONGEST_FILE_NAME and os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111
        raise UserError(
            f"{text!r} is the name of a file or a folder, but a string is evaluated as it is. To"
            f" evaluate what it holds, give pathlib.Path({text!r})."
        )
