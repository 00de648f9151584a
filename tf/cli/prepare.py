"""`prepare`, which is also what data_utils.py runs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..config.data import TOKEN_FLAGS, CorpusConfig, DataPaths
from ..config.fields import Settings, setting
from ..config.presets import AUTO, PresetConfig
from ..config.run import CommandSettings
from ..data.batches import RecordLayout
from ..data_utils import prepare
from ..errors import UserError
from ..training import auto


@dataclasses.dataclass(frozen=True)
class RecordConfig(Settings):
    """Records (`train` and `eval` also work without them)."""

    train_batch_size: int = setting(256, "Batch size of training; 0 skips the split.", minimum=0)
    batch_chunk: int = setting(1, "Chunks that training cuts a batch into.", minimum=1)
    valid_batch_size: int = setting(256, "Batch size of the valid split; 0 skips it.", minimum=0)
    eval_batch_size: int = setting(
        16, "Above 0, write only the test split; with 0, train and valid.", minimum=0
    )
    tgt_len: int = setting(70, "Tokens in a segment.", minimum=1, maximum=2**26)
    num_passes: int = setting(10, "Rotated copies of the train split.", minimum=1, maximum=10_000)
    num_shuffle: int = setting(4, "Shuffled copies of each lm1b shard.", minimum=1, maximum=100)
    num_procs: int = setting(1, "Processes that share lm1b's shards.", minimum=1, maximum=1024)
    seed: int = setting(0, "Fixes the rotations and the shuffles.", minimum=0)

    def layouts(self) -> list[RecordLayout]:
        if self.eval_batch_size:
            return [RecordLayout("test", self.eval_batch_size, self.tgt_len)]
        streams, rest = divmod(self.train_batch_size, self.batch_chunk)
        if rest:
            raise UserError(
                f"--batch_chunk={self.batch_chunk} does not divide"
                f" --train_batch_size={self.train_batch_size}."
            )
        sizes = {"train": streams, "valid": self.valid_batch_size}
        return [RecordLayout(split, size, self.tgt_len) for split, size in sizes.items() if size]


@dataclasses.dataclass(frozen=True)
class Ignored(Settings):
    """Accepted for the original's sake, without effect."""

    num_core_per_host: int = setting(8, "Unused.")
    max_batch: int = setting(-1, "Unused.")
    debug: bool = setting(False, "Unused.")
    use_tpu: bool = setting(False, "Unused.")


@dataclasses.dataclass(frozen=True)
class PrepareSettings(CommandSettings):
    preset: PresetConfig
    data: DataPaths
    corpus: CorpusConfig
    records: RecordConfig
    ignored: Ignored

    @classmethod
    def evaluates(cls, given: Mapping[str, Any]) -> bool:
        return bool(given.get("eval_batch_size", RecordConfig.eval_batch_size))


def run(settings: PrepareSettings) -> None:
    config, flags = settings.records, settings.corpus
    layouts, given = config.layouts(), CorpusConfig.among(settings.given)
    if settings.preset.preset == AUTO:
        flags = CorpusConfig(**auto.choose_tokens(settings.given)[0] | given)
    prepare(
        settings.data,
        flags,
        {layout: config.num_passes if layout.split == "train" else 1 for layout in layouts},
        shuffles=config.num_shuffle,
        seed=config.seed,
        processes=config.num_procs,
        chose_tokens=bool(given.keys() & TOKEN_FLAGS),
    )
