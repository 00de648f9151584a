"""The `train` command."""

from pathlib import Path
from typing import Any

from .. import config, runtime
from ..console import start_logging
from ..data.config import CorpusConfig, DataPaths
from ..distributed.config import ClusterConfig
from ..distributed.launch import launch_if_asked, placement
from ..model_folder import ModelFolder, candidates
from ..presets import PRESETS, PresetConfig
from ..training.settings import RunSettings
from .common import architecture_flags, open_corpus, with_preset
from .options import Options

GROUPS = (
    PresetConfig,
    DataPaths,
    config.ModelPaths,
    config.TrainConfig,
    config.OptimizerConfig,
    config.ContextConfig,
    config.ModelConfig,
    config.DropoutConfig,
    config.InitConfig,
    config.DeviceConfig,
    ClusterConfig,
    config.EvalConfig,
    config.ReportConfig,
    CorpusConfig,
)


def run(options: Options) -> int:
    status = launch_ranks(options)
    return train_here(options) if status is None else status


def launch_ranks(options: Options) -> int | None:
    """Runs the command line on --ranks processes. None means that this process is to train."""
    start_logging(quiet=placement().rank > 0)
    options = with_preset(options)
    settings = _settings(options)
    train, resumes = settings.train, ModelFolder(settings.model_dir).checkpoints()
    if train.warm_start_path and placement().rank == 0 and (train.restart or not resumes):
        candidates(Path(train.warm_start_path))
    return launch_if_asked(
        options.get(ClusterConfig),
        options.argv,
        train_batch_size=train.train_batch_size,
        batch_chunk=train.batch_chunk,
    )


def train_here(options: Options) -> int:
    options = with_preset(options)
    corpus = open_corpus(options)
    settings = _settings(options, architecture_flags(options, corpus))

    runtime.start_tensorflow(processes=placement().local_size)
    from ..distributed.engine import start
    from ..training.run import Run

    engine = start(options.get(ClusterConfig))
    try:
        with engine.failures():
            execution = runtime.choose_execution(options.get(config.DeviceConfig))
            return Run(settings, corpus, engine, execution).train()
    finally:
        engine.close()


def _settings(options: Options, architecture: dict[str, Any] | None = None) -> RunSettings:
    context, preset = options.get(config.ContextConfig), options.get(PresetConfig).preset
    options.get(config.ModelConfig)  # Refuses an impossible architecture now.
    return RunSettings(
        model_dir=Path(options.get(config.ModelPaths).model_dir),
        architecture=architecture or {},
        train=options.get(config.TrainConfig),
        optimizer=options.get(config.OptimizerConfig),
        context=context,
        dropout=options.get(config.DropoutConfig),
        init=options.get(config.InitConfig),
        evaluation=options.get(config.EvalConfig),
        evaluation_context=PRESETS[preset].evaluation if preset else context,
        report=options.get(config.ReportConfig),
    )
