"""Where a run starts from, and what that means for its folder. All of this is rank 0's work."""

import dataclasses
import math
import shlex
from pathlib import Path

import numpy as np

from ..checkpoints import bundle
from ..checkpoints.description import INPUT_FLAGS, Description, places_of
from ..checkpoints.folder import NEWEST, ModelFolder
from ..checkpoints.loading import BEST_LOSS_KEY, BEST_STEP_KEY, SavedCheckpoint, open_checkpoint
from ..config.presets import AUTO
from ..config.run import RunSettings
from ..config.training import OptimizerConfig, Stretch
from ..console import log
from ..data_utils import Corpus
from ..nn.specs import Spec
from ..nn.weights import Source
from . import rules, state
from .curves import read_history
from .step import Progress, Trainer, rate_at

_RARE_SHARE = 0.1


class StartingPoint:
    """The newest sound checkpoint in the folder, else --warm_start_path, else fresh weights."""

    def __init__(self, settings: RunSettings, corpus: Corpus) -> None:
        self._settings, self._corpus = settings, corpus
        self._folder, self._vocabulary = ModelFolder(settings.model_dir), corpus.vocabulary()
        self._resumes = bool(self._folder.checkpoints()) and not settings.train.restart
        self.saved: SavedCheckpoint | None = None
        self.progress = Progress(settings.train.train_steps)
        self._stretch: Stretch | None = None
        if self._resumes:
            self.saved = open_checkpoint(settings.model_dir, self._checked, "newest")
            self._take_up(self.saved)
        elif settings.train.warm_start_path:
            self.saved = open_checkpoint(Path(settings.train.warm_start_path), self._checked)
        if not (self._resumes or self._folder.description()):
            for prefix in self._folder.checkpoints():  # Another kind of model is not ours to move.
                bundle.Checkpoint(prefix).architecture()
        self.history = read_history(settings.model_dir, self.progress.step) if self._resumes else []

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
        progress.since_best = checkpoint.number(state.SINCE_BEST_KEY, 0)
        self._stretch = saved.description.stretch
        if "minutes" in given and "train_steps" not in given:
            self._add_minutes(saved.description, given["minutes"])

    def _add_minutes(self, before: Description, minutes: float) -> None:
        """The shorter the new stretch is beside the run so far, the lower its peak."""
        settings, progress, last = self._settings, self.progress, self._stretch or Stretch()
        recorded = OptimizerConfig(**OptimizerConfig.among(before.training))
        rate = rate_at(recorded, progress, self._stretch)
        a_minute = (progress.length - last.start) / (before.training.get("minutes") or minutes)
        steps = max(2 * rules.VALIDATIONS, round(a_minute * minutes))  # The clock will correct it.
        peak = max(math.sqrt(steps / (steps + progress.step)), rate / (recorded.learning_rate or 1))
        warm_up = settings.given.get("warmup_steps", rules.warmup_steps(steps))
        peak = 1.0 if "learning_rate" in settings.given else peak
        self._stretch = Stretch(progress.step, rate, warm_up, peak)
        progress.length, progress.since_best = progress.step + steps, 0

    def is_finished(self) -> bool:
        settings, progress = self._settings, self.progress
        if progress.step >= progress.length:
            more = "Raise --train_steps to extend it"
        elif 0 < settings.train.patience <= progress.since_best:
            more = "Raise --patience to extend it"
        else:
            return False
        if settings.preset.preset == AUTO:
            more = f"{shlex.quote(f'--model_dir={self._folder.path}')} --minutes=N trains it on"
        self._folder.publish()  # A kill may have come right after the last save.
        log.info(
            f"The run in {self._folder.path} is finished, at step {progress.step}. {more}, and"
            " --restart sets it aside to start afresh."
        )
        return True

    def description(self) -> Description:
        settings, corpus, vocabulary = self._settings, self._corpus, self._vocabulary
        size, recipe = corpus.info.vocab_size, settings.recipe()
        if self.saved:  # New tokens join the last cluster, so every old id keeps its place.
            start = self.saved.description
            cutoffs = start.model.cutoffs and (*start.model.cutoffs[:-1], size)
            model = dataclasses.replace(start.model, vocab_size=size, cutoffs=cutoffs)
        else:
            model = settings.new_model(size, corpus.info.cutoffs)
            start = Description(model, settings.context)
        inputs = dict(recipe)
        if self._resumes:  # What the run began with has had its effect, and stays on record.
            began = {"warm_start_path", *vars(settings.corpus)} & start.training.keys()
            recipe |= {name: start.training[name] for name in began}
            inputs |= {name: start.inputs(settings.model_dir).get(name) for name in began}
        return Description(
            model,
            settings.evaluation_context,
            vocabulary.fingerprint if vocabulary else start.vocabulary,
            recipe | {"cutoffs": model.cutoffs or (0,), "train_steps": self.progress.length},
            places_of(inputs, settings.model_dir),
            {"settings": corpus.settings(), "train_tokens": corpus.tokens("train") or 0},
            stretch=self._stretch,
        )

    def load_best(self, trainer: Trainer) -> bool:
        """Gives `trainer` the weights of the run's best checkpoint, if it still has that."""
        if self.progress.best_step:
            try:
                best = bundle.Checkpoint(self._folder.checkpoint(self.progress.best_step))
                trainer.model.weights.assign(best.source())
            except bundle.DamagedCheckpoint:
                log.warning("The best checkpoint is damaged or gone, so the search starts over")
                self.progress.best_step, self.progress.best_loss = 0, math.inf
        return bool(self.progress.best_step)

    def load(self, trainer: Trainer, description: Description) -> dict[str, np.ndarray]:
        """Fills `trainer` and readies the folder. Returns the streams' state, if there is any."""
        streams, trainer.progress = {}, self.progress
        vocabulary = self._vocabulary or (self.saved and self.saved.vocabulary())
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
            if before.training[name] != now.training[name] and name not in INPUT_FLAGS
        ]
        old, new = (d.corpus.get("settings", {}).get("train_ids") for d in (before, now))
        if changes := changes + ["the training text"] * bool(old and new and old != new):
            log.info("Changed since then: %s", ", ".join(changes))


def _grown(saved: SavedCheckpoint) -> Source:
    """The weights, with the mean of the rarest tokens' rows and biases for each new token.

    Its logit is then the mean of theirs in every context, so it starts as a rare one. Zeros or
    random rows could take most of the probability from the old tokens.
    """
    rare = max(1, round(_RARE_SHARE * saved.description.model.cluster_sizes[-1]))

    def read(name: str, spec: Spec) -> np.ndarray:
        old = saved.checkpoint.source()(name, spec)
        if not (added := spec.shape[0] - len(old)):
            return old
        return np.concatenate([old, np.repeat(old[-rare:].mean(0, keepdims=True), added, 0)])

    return read
