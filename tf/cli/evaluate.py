"""The `eval` command."""

from pathlib import Path
from typing import TYPE_CHECKING

from .. import config, runtime
from ..console import log
from ..data.config import CorpusConfig, DataPaths
from ..data_utils import Corpus
from ..distributed.config import ClusterConfig
from ..distributed.launch import placement
from ..errors import UserError
from ..exp_utils import Report, exit_status
from ..layout import count_parameters
from ..model_folder import candidates
from ..presets import PresetConfig
from .common import architecture_flags, open_corpus, with_preset
from .options import Options

if TYPE_CHECKING:
    from ..inference.evaluation import Scorer
    from ..model import TransformerXL
    from ..saved import Saved

GROUPS = (
    PresetConfig,
    DataPaths,
    config.ModelPaths,
    config.EvalConfig,
    config.ContextConfig,
    config.DynamicConfig,
    config.DeviceConfig,
    config.ReportConfig,
    config.ModelConfig,
    config.InitConfig,
    CorpusConfig,
)
# The original's users pass one list of flags to training and to evaluation.
IGNORED_GROUPS = (config.TrainConfig, config.OptimizerConfig, config.DropoutConfig, ClusterConfig)


def run(options: Options, *, after_training: bool = False) -> int:
    if placement().rank > 0:
        return 0  # One device evaluates.
    options = with_preset(options, evaluation=True)
    dynamic, targets = options.get(config.DynamicConfig), options.get(config.ReportConfig)
    # One row adapts best: it does not share its weights with other texts.
    settings = options.get(
        config.EvalConfig, **{"eval_batch_size": 1} if dynamic.dynamic_eval else {}
    )
    _check_paths(options.get(config.ModelPaths), settings)
    corpus = open_corpus(options)

    runtime.start_tensorflow()
    from ..distributed.engine import pin_gpu
    from ..inference.evaluation import evaluate
    from ..profiling import Profiler

    if not after_training:
        pin_gpu()
    model, context = _load(options, corpus)
    rows, math_name = (
        settings.eval_batch_size,
        "amp" if options.get(config.DeviceConfig).amp else "fp32",
    )
    records = corpus.records(settings.eval_split, rows, context.tgt_len)
    log.info("#params: %d", count_parameters(model.config))
    log.info("Evaluating with: bs %d, math %s", rows, math_name)
    described = ", ".join(f"{name} {value}" for name, value in vars(context).items())
    log.info(
        "Context: %s; %s, %s",
        described,
        runtime.device_name(),
        model.execution.describe(inference=True),
    )

    report = Report(Path(targets.raport_file))
    if not after_training:
        report.begin()
    profiler = Profiler(Path(options.get(config.ModelPaths).model_dir) if targets.profile else None)
    scorer = _scorer(model, rows, context, dynamic, corpus)
    vocabulary = corpus.vocabulary()
    token_bytes = vocabulary.token_bytes() if vocabulary else None
    loss, throughput = evaluate(scorer, records, settings, report, profiler, token_bytes)
    return exit_status(targets, loss, throughput)


def _check_paths(paths: config.ModelPaths, settings: config.EvalConfig) -> None:
    if paths.eval_ckpt_path != "random":
        named = paths.eval_ckpt_path not in (None, "", "best")
        candidates(Path(str(paths.eval_ckpt_path) if named else paths.model_dir))
    if settings.token_losses and not Path(settings.token_losses).parent.is_dir():
        raise UserError(f"--token_losses={settings.token_losses} is in no existing folder.")


def _scorer(
    model: "TransformerXL",
    rows: int,
    context: config.ContextConfig,
    dynamic: config.DynamicConfig,
    corpus: Corpus,
) -> "Scorer":
    from ..inference.dynamic import STATISTICS_ROWS, DynamicScorer
    from ..inference.evaluation import CachedScorer

    if not dynamic.dynamic_eval:
        return CachedScorer(model, rows, context)
    training = corpus.records("train", STATISTICS_ROWS, context.tgt_len)
    return DynamicScorer(model, rows, context, dynamic, training)


def _load(options: Options, corpus: Corpus) -> tuple["TransformerXL", config.ContextConfig]:
    from ..model import TransformerXL
    from ..saved import chosen_path, load_newest
    from ..weights import initial_values

    execution = runtime.choose_execution(options.get(config.DeviceConfig))
    paths = options.get(config.ModelPaths)
    if paths.eval_ckpt_path == "random":
        log.info("Evaluate random")
        sizes = {"vocab_size": corpus.info.vocab_size, "cutoffs": corpus.info.cutoffs}
        source = initial_values(options.get(config.InitConfig))
        model = TransformerXL(options.get(config.ModelConfig, **sizes), source, execution)
        return model, options.get(config.ContextConfig)

    def load(saved: "Saved") -> tuple[TransformerXL, config.ContextConfig]:
        # The checkpoint overrides a preset's architecture, but not a flag.
        saved.require_agreement(architecture_flags(Options(options.given), corpus), corpus)
        model = saved.model(execution)
        log.info("Evaluate %s", saved.checkpoint.prefix)
        return model, options.get(config.ContextConfig, **vars(saved.description.context))

    return load_newest(chosen_path(paths), load)
