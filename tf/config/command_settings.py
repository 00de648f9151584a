"""The settings of a whole command: a dataclass whose fields are groups of settings.

`train` and `eval` have theirs here. Every other command declares its own, in its file in cli/.
"""

import dataclasses
import time
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from typing_extensions import Self

from .corpus_options import CorpusConfig, DataPaths
from .fields import Flag, FlagValues, Frozen, Settings, setting, without
from .inference_options import CacheConfig, DynamicConfig, EvalConfig, EvalInput
from .model_options import ContextConfig, DeviceConfig, DropoutConfig, InitConfig, ModelConfig
from .presets import AUTO, PRESETS, PlanConfig, PresetConfig
from .training_options import ClusterConfig, OptimizerConfig, TrainConfig


class ModelPaths(Settings):
    """Model files."""

    RECORDED = "never"

    model_dir: str = setting(
        "LM-TFM", "The model folder, with its checkpoints, settings and vocabulary.", path=True
    )
    eval_ckpt_path: str | None = setting(
        None,
        "The path of a checkpoint to use instead of the default checkpoint of --model_dir. `newest`"
        " and `best` (by validation loss) choose within --model_dir. `random` makes eval use"
        " untrained weights. train refuses this flag.",
        path=True,
    )

    @property
    def source(self) -> Path:
        """The folder or the checkpoint to load from."""
        if self.eval_ckpt_path and not self.which:
            return Path(self.eval_ckpt_path)
        return Path(self.model_dir)

    @property
    def which(self) -> str:
        """The checkpoint to take from a folder: "best", "newest", or "" for its default."""
        return self.eval_ckpt_path if self.eval_ckpt_path in ("best", "newest") else ""


class ReportConfig(Settings):
    """Reports."""

    raport_file: str = setting(
        "summary.json",
        "Write the losses and speeds to this file, in the format of NVIDIA's dllogger.",
        path=True,
    )
    target_perplexity: float | None = setting(
        None, "Exit with status 3 if the final perplexity is above this.", above=0
    )
    target_throughput: float | None = setting(
        None, "Exit with status 3 if the mean speed, in tokens per second, is below this.", above=0
    )
    verbose: bool = setting(
        False,
        "Show the full log, with NVIDIA's lines, on a terminal too. Without this, eval and a run"
        " of auto show only a progress bar and their result there.",
        recorded="never",
    )
    profile: bool = setting(
        False,
        "Profile a few steps, and save the trace in MODEL_DIR/plugins for TensorBoard.",
        recorded="never",
    )


class EvaluationContext(Settings):
    """Context of evaluation. Validation and later commands use these instead of training's."""

    RECORDED = "for_every_command"

    eval_tgt_len: int | None = setting(
        None, "Tokens in a segment, in place of --tgt_len.", minimum=1, maximum=2**20
    )
    eval_mem_len: int | None = setting(
        None, "Length of the memory, in place of --mem_len.", minimum=0, maximum=2**24
    )
    eval_same_length: bool | None = setting(
        None, "Give all tokens the same attention length, in place of --same_length."
    )
    eval_clamp_len: int | None = setting(
        None, "The largest relative position, in place of --clamp_len.", minimum=-1, maximum=2**24
    )


def evaluation_context_of(flags: Mapping[str, Any]) -> ContextConfig:
    """Returns the context of training in `flags`, with the changes of --eval_tgt_len and so on."""
    changes = {
        name.removeprefix("eval_"): value
        for name, value in EvaluationContext.among(flags).items()
        if value is not None
    }
    return ContextConfig.of({**flags, **changes})


class CommandSettings(Frozen):
    """The base of each command's settings. A subclass adds a field for each group that it takes.

    `resolve.resolve` makes the settings, and also fills in the fields here.
    """

    IGNORED: ClassVar[Sequence[str]] = ()  # Flags that NVIDIA's release accepts without effect.

    _: dataclasses.KW_ONLY
    given: Mapping[str, Any]  # The flags that the user gave.
    chosen: Mapping[str, Any]  # Those, and the flags from the model folder and from the preset.
    arguments: Sequence[str] = ()  # The words of the command line that are not flags.
    started: float = dataclasses.field(default_factory=time.time, compare=False)
    # The model folder that the weights come from, if there is one, and two parts of its model.json.
    weights_folder: str | None = None
    corpus_record: Mapping[str, Any] | None = None
    fitted: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def groups(cls) -> dict[str, type[Settings]]:
        """Returns the class of each group, by the name of its field."""
        annotations = typing.get_type_hints(cls).items()
        return {
            name: kind for name, kind in annotations if Settings in getattr(kind, "__mro__", ())
        }

    @classmethod
    def flags(cls) -> dict[str, Flag]:
        """Returns the flags of all groups."""
        groups = cls.groups().values()
        return {name: flag for group in groups for name, flag in group.flags().items()}

    @classmethod
    def build(cls, chosen: Mapping[str, Any], **others: Any) -> Self:
        """Makes each group from the `chosen` flags. `others` are the fields that are no groups."""
        groups: dict[str, Any] = {name: group.of(chosen) for name, group in cls.groups().items()}
        return cls(chosen=chosen, **groups, **others)

    def with_defaults(self, **values: Any) -> Self:
        """Returns these settings with other `values` for flags that were not given."""
        chosen = {**self.chosen, **without(values, self.given)}
        groups: dict[str, Any] = {name: group.of(chosen) for name, group in self.groups().items()}
        return dataclasses.replace(self, chosen=chosen, **groups)

    @classmethod
    def evaluates(cls, given: Mapping[str, Any]) -> bool:
        """Returns whether a preset gives this command its evaluation context, or training's."""
        return True

    def new_model(self, vocab_size: int, cutoffs: tuple[int, ...]) -> ModelConfig:
        """Returns the architecture for new weights, given the corpus's vocabulary and cutoffs.

        A corpus that has no cutoffs gets those of the preset, as far as they fit.
        """
        preset = PRESETS.get(self.chosen.get("preset") or "")
        user_chose_cutoffs = "cutoffs" in self.given or "corpus_info_path" in self.given
        if preset and not cutoffs and not user_chose_cutoffs:
            fitting = [cutoff for cutoff in preset.cutoffs if cutoff < vocab_size]
            cutoffs = (0, *fitting, vocab_size) if fitting else ()
        return ModelConfig(**ModelConfig.among(self.chosen), vocab_size=vocab_size, cutoffs=cutoffs)


class RunSettings(CommandSettings):
    """The settings of `train`. `model` lacks what the corpus decides: see `new_model`."""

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
        return self.weights_folder == str(self.model_dir)

    @property
    def is_auto(self) -> bool:
        return self.preset.preset == AUTO

    @property
    def evaluation_context(self) -> ContextConfig:
        return evaluation_context_of(vars(self.context) | vars(self.validation))

    def flags_to_record(self) -> FlagValues:
        """Returns the flags that model.json has under `training`: all but the architecture."""
        values = {}
        for field, group in self.groups().items():
            for name, flag in group.flags().items():
                if flag.recorded != "never" and group is not ModelConfig:
                    values[name] = getattr(getattr(self, field), name)
        return values


class EvalSettings(CommandSettings):
    """The settings of `eval`. `model` and `init` are for --eval_ckpt_path=random."""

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
