"""What a run does before it imports TensorFlow: it starts its ranks, and opens its corpus."""

import json
import tempfile
from pathlib import Path

from ..checkpoints.model_folder import ModelFolder
from ..config.command_settings import RunSettings
from ..config.fields import lists_to_tuples
from ..data_utils import Corpus
from ..distributed.cluster import placement
from ..distributed.launch import launch_if_asked
from ..system.console import start_logging

# Each rank that --ranks starts runs `main.py _rank FILE`. FILE has the settings, so that all ranks
# get the same ones without planning again.
RANK_COMMAND = "_rank"
_FIELDS_FOR_RANKS = ("given", "chosen", "weights_folder", "corpus_record", "started")


def start_log_of_run(settings: RunSettings) -> None:
    """Starts the log. Only a run of auto gets the brief one: NVIDIA's runs keep their lines."""
    verbose = settings.report.verbose or not settings.is_auto
    start_logging(quiet=placement().rank > 0, verbose=verbose)


def launch_ranks(settings: RunSettings) -> int | None:
    """Runs the processes that --ranks asks for, and returns their exit status.

    Returns None if this process is itself to train: alone, or as a rank that a launcher started.
    """
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "settings.json")
        fields = {name: getattr(settings, name) for name in _FIELDS_FOR_RANKS}
        file.write_text(json.dumps(fields), encoding="utf-8")
        return launch_if_asked(
            settings.cluster,
            [RANK_COMMAND, str(file)],
            train_batch_size=settings.train.train_batch_size,
            batch_chunk=settings.train.batch_chunk,
        )


def settings_of_rank(file: Path) -> RunSettings:
    """Returns the settings that `launch_ranks` has written to `file`."""
    fields = json.loads(file.read_bytes())
    for name in ("given", "chosen"):
        fields[name] = lists_to_tuples(fields[name])
    return RunSettings.build(**fields)


def open_corpus(settings: RunSettings) -> Corpus:
    """Opens the run's corpus. A run that starts from a model keeps that model's token ids."""
    vocabulary = None
    if settings.weights_folder:
        vocabulary = ModelFolder(Path(settings.weights_folder)).vocabulary()
    return Corpus.open(
        settings.data,
        settings.corpus,
        seed=settings.init.seed,
        vocabulary=vocabulary,
        recorded=settings.corpus_record if vocabulary else None,
        fine_tuning=bool(vocabulary) and not settings.resumes,
    )
