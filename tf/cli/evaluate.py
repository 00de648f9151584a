"""The `eval` command."""

import contextlib
import types
from pathlib import Path
from typing import Any

from .. import runtime
from ..checkpoints.folder import folder_of
from ..checkpoints.ownership import require_outputs
from ..config.data import CorpusConfig
from ..config.model import ContextConfig
from ..config.run import EvalSettings
from ..data_utils import Corpus
from ..distributed.cluster import placement
from ..errors import UserError


def run(settings: EvalSettings, *, after_training: bool = False) -> int:
    if placement().rank > 0:
        return 0  # One device evaluates.
    paths = settings.paths
    folder = None if paths.eval_ckpt_path == "random" else folder_of(paths.source)
    vocabulary = folder.vocabulary() if folder else None
    check_files(settings, [folder.path] if folder else [])
    fits = settings.cache.needs_fitting and settings.data.data_dir
    with contextlib.ExitStack() as stack:
        corpus = None
        if not (settings.file.input and vocabulary) or settings.dynamic.dynamic_eval or fits:
            flags = CorpusConfig() if settings.file.input else settings.corpus
            record = settings.corpus_record
            corpus = stack.enter_context(
                Corpus.open(
                    settings.data, flags, read_only=True, vocabulary=vocabulary, recorded=record
                )
            )
        runtime.start_tensorflow()
        from ..inference.measurement import measure

        runtime.pin_gpu()
        old: Any = types.SimpleNamespace(**vars(settings), rows=settings.rows)
        old.architecture, old.context = settings.given, ContextConfig.among(settings.chosen)
        return measure(old, corpus, vocabulary, append=after_training)


def check_files(settings: EvalSettings, folders: list[Path]) -> None:
    losses, file = settings.evaluation.token_losses, settings.file.input
    if losses and not Path(losses).parent.is_dir():
        raise UserError(f"--token_losses={losses} is in no existing folder.")
    if file and settings.evaluation.max_eval_batch > 0:
        raise UserError("--input evaluates all of a file. Leave --max_eval_batch out.")
    if file is not None and (not Path(file).exists() or Path(file).is_dir()):
        raise UserError(f"--input={file} is no file. For a corpus folder, use --data_dir.")
    require_outputs(settings.chosen, folders)
