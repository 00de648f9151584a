"""What a command is told: a dataclass whose fields are its groups of settings."""

import dataclasses
import time
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from typing_extensions import Self

from .corpus_options import CorpusConfig, DataPaths
from .fields import Flag, Frozen, Settings, setting
from .inference_options import CacheConfig, DynamicConfig, EvalConfig, EvalInput
from .model_options import ContextConfig, DeviceConfig, DropoutConfig, InitConfig, ModelConfig
from .presets import PRESETS, PlanConfig, PresetConfig
from .training_options import ClusterConfig, OptimizerConfig, TrainConfig


class ModelPaths(Settings):
    """Model files."""

    KEPT = "never"
    model_dir: str = setting("LM-TFM", "A run's folder: checkpoints, settings, tokens.", path=True)
    eval_ckpt_path: str | None = setting(
        None,
        "A checkpoint to use instead of the one that --model_dir stands for. `newest` and `best`"
        " (at validation) choose within that folder, and `random` is fresh weights.",
        path=True,
    )

    @property
    def source(self) -> Path:
        """The folder or the checkpoint to look in."""
        return Path(self.model_dir if self.which else self.eval_ckpt_path or self.model_dir)

    @property
    def which(self) -> str:
        """The choice within a folder, if one was made."""
        return self.eval_ckpt_path if self.eval_ckpt_path in ("best", "newest") else ""


class ReportConfig(Settings):
    """Reports."""

    raport_file: str = setting("summary.json", "The report, in dllogger's format.", path=True)
    target_perplexity: float | None = setting(
        None, "Exit with status 3 if the last perplexity is above this.", above=0
    )
    target_throughput: float | None = setting(
        None, "Exit with status 3 if the mean tokens a second are below this.", above=0
    )
    profile: bool = setting(
        False, "Trace a few steps into MODEL_DIR/plugins for TensorBoard.", kept="never"
    )


class CommandSettings(Frozen):
    """`given` has the flags that were typed, and `chosen` also those of the folder and the preset.

    The weights come from the folder `start`, if any. `corpus_record` is what it recorded of its
    corpus, and `fitted` of the continuous cache.
    """

    IGNORED: ClassVar[Sequence[str]] = ()  # Flags that the original accepts here without effect.
    _: dataclasses.KW_ONLY
    given: Mapping[str, Any]
    chosen: Mapping[str, Any]
    arguments: Sequence[str] = ()
    start: str | None = None
    corpus_record: Mapping[str, Any] | None = None
    fitted: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    started: float = dataclasses.field(default_factory=time.time, compare=False)

    @classmethod
    def groups(cls) -> dict[str, type[Settings]]:
        hints = typing.get_type_hints(cls).items()
        return {name: kind for name, kind in hints if Settings in getattr(kind, "__mro__", ())}

    @classmethod
    def flags(cls) -> dict[str, Flag]:
        return {n: flag for group in cls.groups().values() for n, flag in group.flags().items()}

    @classmethod
    def build(cls, chosen: Mapping[str, Any], **others: Any) -> Self:
        groups: dict[str, Any] = {name: group.of(chosen) for name, group in cls.groups().items()}
        return cls(chosen=chosen, **groups | others)

    def new_model(self, vocab_size: int, cutoffs: tuple[int, ...]) -> ModelConfig:
        """For fresh weights. A corpus without cutoffs gets those of the preset that fit."""
        preset = PRESETS.get(self.chosen.get("preset") or "")
        if preset and not (cutoffs or self.given.keys() & {"cutoffs", "corpus_info_path"}):
            inner = [cutoff for cutoff in preset.cutoffs if cutoff < vocab_size]
            cutoffs = (0, *inner, vocab_size) if inner else ()
        return ModelConfig(**ModelConfig.among(self.chosen), vocab_size=vocab_size, cutoffs=cutoffs)

    @classmethod
    def evaluates(cls, given: Mapping[str, Any]) -> bool:
        """Whether a preset is to supply its evaluation context, and not that of training."""
        return True


class EvaluationContext(Settings):
    """Context of validation and of the trained model, where it differs from training's."""

    KEPT = "model"
    eval_tgt_len: int | None = setting(None, "Its --tgt_len.", minimum=1, maximum=2**20)
    eval_mem_len: int | None = setting(None, "Its --mem_len.", minimum=0, maximum=2**24)
    eval_same_length: bool | None = setting(None, "Its --same_length.")
    eval_clamp_len: int | None = setting(None, "Its --clamp_len.", minimum=-1, maximum=2**24)


class RunSettings(CommandSettings):
    """Those of `train`. `model` is for fresh weights, and lacks what the corpus decides."""

    paths: ModelPaths
    preset: PresetConfig
    plan: PlanConfig
    data: DataPaths
    train: TrainConfig
    optimizer: OptimizerConfig
    context: ContextConfig
    model: ModelConfig
    dropout: DropoutConfig
    init: InitConfig
    device: DeviceConfig
    cluster: ClusterConfig
    evaluation: EvalConfig
    validation: EvaluationContext
    report: ReportConfig
    corpus: CorpusConfig

    @property
    def model_dir(self) -> Path:
        return Path(self.paths.model_dir)

    @property
    def resumes(self) -> bool:
        return self.start == str(self.model_dir)

    @property
    def evaluation_context(self) -> ContextConfig:
        own = vars(self.validation).items()
        changes = {name.removeprefix("eval_"): value for name, value in own if value is not None}
        return dataclasses.replace(self.context, **changes)

    def recipe(self) -> dict[str, Any]:
        """The flags that the model folder records beside the architecture."""
        return {
            name: getattr(getattr(self, field), name)
            for field, group in self.groups().items()
            for name, flag in group.flags().items()
            if flag.kept != "never" and group is not ModelConfig
        }


class EvalSettings(CommandSettings):
    """Those of `eval`. `model` and `init` are for random weights."""

    IGNORED = (
        *("learning_rate", "clip", "min_lr_ratio", "warmup_steps", "jit_optimizer", "dropout"),
        *("train_batch_size", "batch_chunk", "train_steps", "log_interval", "save_steps"),
        *("dropatt", "horovod", "num_core_per_host"),
    )
    paths: ModelPaths
    file: EvalInput
    data: DataPaths
    evaluation: EvalConfig
    context: ContextConfig
    dynamic: DynamicConfig
    cache: CacheConfig
    device: DeviceConfig
    report: ReportConfig
    preset: PresetConfig
    model: ModelConfig
    init: InitConfig
    corpus: CorpusConfig

    @property
    def rows(self) -> int | None:
        """None where the length of --input is to decide."""
        if "eval_batch_size" in self.given or not (self.dynamic.dynamic_eval or self.file.input):
            return self.evaluation.eval_batch_size
        return 1 if self.dynamic.dynamic_eval else None  # Alone, a row adapts the weights best.
