"""The way into a run: starts its ranks, or opens its corpus and loads TensorFlow to be one."""

import json
import tempfile
from pathlib import Path

from ..checkpoints.model_folder import ModelFolder
from ..config.command_settings import RunSettings
from ..config.fields import from_json
from ..data_utils import Corpus
from ..distributed.cluster import placement
from ..distributed.launch import launch_if_asked
from ..system import startup
from ..system.console import start_logging

RANK_COMMAND = "_rank"


def run(settings: RunSettings) -> int:
    """Returns the exit status."""
    start_logging(quiet=placement().rank > 0)
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        names = ("given", "chosen", "start", "corpus_record", "started")
        json.dump({name: getattr(settings, name) for name in names}, file)
        file.flush()
        status = launch_if_asked(
            settings.cluster,
            [RANK_COMMAND, file.name],
            train_batch_size=settings.train.train_batch_size,
            batch_chunk=settings.train.batch_chunk,
        )
    return _train_here(settings) if status is None else status


def run_as_a_rank(file: Path) -> int:
    """With the settings that `run` resolved for all."""
    start_logging(quiet=placement().rank > 0)
    told = json.loads(file.read_bytes())
    told |= {name: from_json(told[name]) for name in ("given", "chosen")}
    return _train_here(RunSettings.build(**told))


def open_corpus(settings: RunSettings) -> Corpus:
    """The text, in the ids of the model that the run starts from."""
    vocabulary = ModelFolder(Path(settings.start)).vocabulary() if settings.start else None
    return Corpus.open(
        settings.data,
        settings.corpus,
        seed=settings.init.seed,
        vocabulary=vocabulary,
        recorded=settings.corpus_record if vocabulary else None,
        fine_tuning=bool(vocabulary) and not settings.resumes,
    )


def _train_here(settings: RunSettings) -> int:
    corpus = open_corpus(settings)
    startup.start_tensorflow(processes=placement().local_size)
    from .train import train

    return train(settings, corpus)
