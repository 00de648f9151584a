"""Where a run starts from, and what that means for its folder. Rank 0 alone looks there."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ..checkpoints import bundle
from ..checkpoints.description import Description, places_of
from ..checkpoints.model_folder import NEWEST, ModelFolder
from ..checkpoints.saved_checkpoint import (
    BEST_LOSS_KEY,
    BEST_STEP_KEY,
    SavedCheckpoint,
    open_checkpoint,
)
from ..config import auto_rules
from ..config.command_settings import EvaluationContext, RunSettings
from ..config.presets import AUTO
from ..config.training_options import OptimizerConfig, ScheduleExtension
from ..data_utils import Corpus
from ..distributed.backend import on_first_rank
from ..nn.execution import choose_cpu_workers
from ..nn.initialization import WeightSource
from ..nn.weight_specs import WeightSpec
from ..system.console import log
from . import state
from .schedule import learning_rate_at
from .step import Progress, Trainer

_RARE_SHARE = 0.1
_VALIDATION = {"text", "eval_batch_size", "max_eval_batch", *EvaluationContext.flags()}


class StartingPoint:
    """The newest sound checkpoint in the folder, else --warm_start_path, else fresh weights."""

    def __init__(self, settings: RunSettings, corpus: Corpus) -> None:
        self._settings, self._corpus = settings, corpus
        self._folder, self._vocabulary = ModelFolder(settings.model_dir), corpus.vocabulary()
        self.saved: SavedCheckpoint | None = None
        self.progress = Progress(settings.train.train_steps)
        self._stretch: ScheduleExtension | None = None

    def find(self) -> bool:
        """False if the run is finished."""
        train, folder, progress = self._settings.train, self._folder, self.progress
        self._resumes = bool(folder.checkpoints()) and not train.restart
        if self._resumes:
            self.saved = open_checkpoint(folder.path, self._checked, "newest")
            self._take_up(self.saved)
        elif train.warm_start_path:
            self.saved = open_checkpoint(Path(train.warm_start_path), self._checked)
        for prefix in () if self._resumes or folder.description() else folder.checkpoints():
            bundle.Checkpoint(prefix).architecture()  # Another kind of model is not ours to move.
        if (
            progress.step < progress.train_steps
            and not 0 < train.patience <= progress.validations_since_best
        ):
            return True
        more = "Raise --patience" if progress.step < progress.train_steps else "Raise --train_steps"
        more = "Give --minutes=N" if self._settings.preset.preset == AUTO else more
        folder.publish()  # A kill may have come right after the last save.
        log.info(
            f"The run in {folder.path} is finished, at step {progress.step}. {more} to extend it."
            " --restart sets it aside to start afresh."
        )
        return False

    def _checked(self, saved: SavedCheckpoint) -> SavedCheckpoint:
        saved.checkpoint.verify()
        old, new = saved.vocabulary(), self._vocabulary
        grows = old and new and list(new.tokens[: min(len(old), len(new) - 1)]) == list(old.tokens)
        if self._resumes or not grows:
            saved.description.require_corpus(self._corpus, self._settings.given, saved.folder)
        return saved

    def _take_up(self, saved: SavedCheckpoint) -> None:
        checkpoint, given, progress = saved.checkpoint, self._settings.given, self.progress
        progress.step, progress.best_step = checkpoint.step, checkpoint.number(BEST_STEP_KEY, 0)
        progress.best_loss = checkpoint.number(BEST_LOSS_KEY, math.inf)
        self._stretch = saved.description.stretch
        # Patience counts afresh in a new stretch, and when validation reads something else.
        before = saved.description.training | saved.description.corpus.get("settings", {})
        now = {**given, **self._corpus.settings()}
        is_as_before = all(now[n] == before[n] for n in _VALIDATION & now.keys() & before.keys())
        if is_as_before and (not self._stretch or progress.step > self._stretch.start):
            progress.validations_since_best = checkpoint.number(state.SINCE_BEST_KEY, 0)
        if "minutes" in given and "train_steps" not in given:
            self._add_minutes(saved.description, given["minutes"])

    def _add_minutes(self, before: Description, minutes: float) -> None:
        """The shorter the new stretch is beside the run so far, the lower its peak."""
        settings, progress, last = (
            self._settings,
            self.progress,
            self._stretch or ScheduleExtension(),
        )
        recorded = OptimizerConfig.of(before.training)
        rate = learning_rate_at(recorded, progress.step, progress.train_steps, self._stretch)
        a_minute = (progress.train_steps - last.start) / (before.training.get("minutes") or minutes)
        steps = max(
            2 * auto_rules.VALIDATIONS, round(a_minute * minutes)
        )  # The clock will correct it.
        peak = max(math.sqrt(steps / (steps + progress.step)), rate / (recorded.learning_rate or 1))
        warm_up = settings.given.get("warmup_steps", auto_rules.warmup_steps(steps))
        peak = 1.0 if "learning_rate" in settings.given else peak
        self._stretch = ScheduleExtension(progress.step, rate, warm_up, peak)
        progress.train_steps, progress.validations_since_best = progress.step + steps, 0

    def description(self, ranks: int) -> Description:
        settings, corpus, vocabulary = self._settings, self._corpus, self._vocabulary
        size, recipe = corpus.info.vocab_size, settings.recipe()
        if self.saved:  # New tokens join the last cluster, so every old id keeps its place.
            start = self.saved.description
            cutoffs = start.model.cutoffs and (*start.model.cutoffs[:-1], size)
            model = dataclasses.replace(start.model, vocab_size=size, cutoffs=cutoffs)
        else:
            model = settings.new_model(size, corpus.info.cutoffs)
            start = Description(model, settings.context)
        if recipe["shares"] is None:  # They decide the dropout's masks, so a resume must keep them.
            shape = settings.train.micro_batch_size // ranks, settings.context.tgt_len
            recipe["shares"] = choose_cpu_workers(settings.device, model, *shape)
        inputs = dict(recipe)
        if self._resumes:  # What the run began with has had its effect, and stays on record.
            began = {"warm_start_path", *vars(settings.corpus)} & start.training.keys()
            recipe |= {name: start.training[name] for name in began}
            inputs |= {name: start.inputs(settings.model_dir).get(name) for name in began}
        return Description(
            model,
            settings.evaluation_context,
            vocabulary.fingerprint if vocabulary else start.vocabulary,
            recipe | {"cutoffs": model.cutoffs or (0,), "train_steps": self.progress.train_steps},
            places_of(inputs, settings.model_dir),
            {"settings": corpus.settings(), "train_tokens": corpus.tokens("train") or 0},
            stretch=self._stretch,
        )

    def load(
        self, trainer: Trainer, description: Description, validate: Callable[[], float] | None
    ) -> None:
        """Fills `trainer` and readies the folder. Every rank must call this together."""
        backend, model, streams = trainer.backend, trainer.model, {}
        # The text or the flags may have changed, and only a better one may replace the best.
        if validate and on_first_rank(backend, lambda: self._load_best(trainer)):
            backend.broadcast(model.weights.flat())
            model.compute_weights.copy_from(model.weights)
            self.progress.best_loss = validate()
        trainer.progress, trainer.schedule_extension = self.progress, description.stretch
        on_first_rank(backend, lambda: streams.update(self._load_here(trainer, description)))
        state.share(trainer, streams)
        self.saved = None  # An open checkpoint would keep its disk space.

    def _load_best(self, trainer: Trainer) -> bool:
        """Gives `trainer` the weights of the run's best checkpoint, if it still has that."""
        if self.progress.best_step:
            try:
                best = bundle.Checkpoint(self._folder.checkpoint(self.progress.best_step))
                trainer.model.weights.assign(best.source())
            except bundle.DamagedCheckpoint:
                log.warning("The best checkpoint is damaged or gone, so the search starts over")
                self.progress.best_step, self.progress.best_loss = 0, math.inf
        return bool(self.progress.best_step)

    def _load_here(self, trainer: Trainer, description: Description) -> dict[str, np.ndarray]:
        """Returns the streams' state, if there is any."""
        streams, vocabulary = {}, self._vocabulary or (self.saved and self.saved.vocabulary())
        if self.saved and self._resumes:
            prefix = self.saved.checkpoint.prefix
            log.info("Resuming from %s, at step %d", prefix, self.progress.step)
            self._say_what_changed(self.saved.description, description)
            streams = state.restore(trainer, self.saved.checkpoint)
            prunable = prefix.name == NEWEST or bundle.is_ours(prefix)
            keep = prunable and not state.holds_a_run(self.saved.checkpoint)
            self._folder.go_on_from(prefix, self.progress.step, keep=keep)
        else:
            if self.saved:
                log.info("Starting from the weights of %s", self.saved.checkpoint.prefix)
                trainer.model.weights.assign(_grown(self.saved))
            if self._folder.own_files():
                log.info("The previous run is now in %s", self._folder.set_run_aside())
        self._folder.describe(description)
        if vocabulary:
            cutoffs = description.model.cutoffs
            dataclasses.replace(vocabulary, cutoffs=cutoffs).save(self._folder.path)
        return streams

    def _say_what_changed(self, before: Description, now: Description) -> None:
        changes = [
            f"--{name} from {before.training[name]} to {now.training[name]}"
            for name in sorted(self._settings.given.keys() & before.training.keys() - {"minutes"})
            if before.training[name] != now.training[name] and RunSettings.flags()[name].is_recipe
        ]
        old, new = (d.corpus.get("settings", {}).get("train_ids") for d in (before, now))
        if changes := changes + ["the training text"] * bool(old and new and old != new):
            log.info("Changed since then: %s", ", ".join(changes))


def _grown(saved: SavedCheckpoint) -> WeightSource:
    """The weights, with the mean of the rarest tokens' rows and biases for each new token.

    Its logit is then the mean of theirs in every context, so it starts as a rare one. Zeros or
    random rows could take most of the probability from the old tokens.
    """
    rare = max(1, round(_RARE_SHARE * saved.description.model.cluster_sizes[-1]))

    def read(name: str, spec: WeightSpec) -> np.ndarray:
        old = saved.checkpoint.source()(name, spec)
        if not (added := spec.shape[0] - len(old)):
            return old
        return np.concatenate([old, np.repeat(old[-rare:].mean(0, keepdims=True), added, 0)])

    return read
