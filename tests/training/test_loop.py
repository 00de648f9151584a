"""When the loop logs, validates, saves and stops, with a trainer that only counts."""

import concurrent.futures
import itertools
import math
import re
import signal
from types import SimpleNamespace

import numpy as np
import pytest

from transformer_xl.config.command_settings import RunSettings
from transformer_xl.distributed.backend import DistributedBackend
from transformer_xl.system.console import start_logging
from transformer_xl.system.errors import UserError
from transformer_xl.training import loop, pacing
from transformer_xl.training.pacing import Pacer
from transformer_xl.training.step import Metrics, Progress

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SOUND = Metrics(2.0, 1.0, 2.0, 1.0, 1.0, 0.0, 0.0, 0.0)


class BesideAnotherRank(DistributedBackend):
    """`events` are the other rank's signal and its wish to save, by step."""

    def __init__(self, events):
        super().__init__()
        self.events, self.exchanges = events, 0

    def gather(self, array):
        self.exchanges += 1
        return np.stack([array, np.array(self.events.get(self.exchanges, (0, 0)), array.dtype)])


class Counting:
    """Update n takes `seconds(n)`. `signals`, `trials` and `metrics` are what happens, by step."""

    learning_rate, scales_loss = 0.1, False
    model = SimpleNamespace(config=SimpleNamespace(vocab_size=50))

    def __init__(self, *, backend=None, seconds=lambda step: 1, signals=(), **flags):
        self.trials, self.metrics = flags.pop("trials", {}), flags.pop("metrics", {})
        self.settings = RunSettings.build({"train_steps": 6} | flags, given={})
        self.progress, self.backend = (
            Progress(self.settings.train.train_steps),
            backend or DistributedBackend(),
        )
        self.train_config = self.settings.train
        self.seconds, self.signals, self.now = seconds, dict(signals), 0.0
        self.saved, self.logged, self.lengths = [], [], []

    def train_step(self, chunks, upcoming):
        self.progress.step += 1
        self.progress.micro_batches_read += len(chunks)
        self.now += self.seconds(self.progress.step)
        if self.progress.step in self.signals:
            signal.raise_signal(self.signals[self.progress.step])

    def read_metrics(self, reset_loss=False):
        return SOUND._replace(**self.metrics.get(self.progress.step, {}))

    def loss_with_current_weights(self):
        return self.trials.get(self.progress.step, 2.0)

    def run(self, valid_losses=None, pacer=None):
        clock = SimpleNamespace(**dict.fromkeys(["time", "monotonic", "perf_counter"], self._now))
        start_logging()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(loop, "time", clock)
            patch.setattr(pacing, "time", clock)
            self.loop = loop.Loop(
                self,
                pass_batches=5,
                save=lambda: self.saved.append(self.progress.step),
                record=lambda step, figures: "lr" in figures and self.logged.append(step),
                record_length=lambda steps: self.lengths.append(steps) or steps,
                validate=valid_losses and iter(valid_losses).__next__,
                pacer=pacer,
            )
            return self.loop.run(itertools.repeat(SimpleNamespace(labels=np.zeros(100))))

    def _now(self):
        return self.now


def test_each_thing_happens_when_it_is_due_and_at_the_end():
    trainer = Counting(train_steps=10, log_interval=4, save_steps=7, eval_interval=3)
    assert trainer.run(valid_losses=[3.0, 3.5, 2.0, 2.5]) == 0
    assert (trainer.logged, trainer.saved) == ([4, 8, 10], [3, 7, 9, 10])  # Each best is saved.
    assert (trainer.progress.best_step, trainer.progress.best_loss) == (9, 2.0)


def test_patience_finishes_a_run_with_a_log_line_and_a_save(capsys):
    trainer = Counting(train_steps=99, eval_interval=2, patience=2)
    assert trainer.run(valid_losses=[3.0, 3.1, 2.0, 2.1, 2.0]) == 0
    assert (trainer.logged, trainer.saved) == ([10], [2, 6, 10])
    assert "Finished at step 10" in capsys.readouterr().err


def test_the_clock_saves_and_tells_the_time_left(capsys):
    trainer = Counting(train_steps=10, log_interval=5, seconds=lambda step: 240)
    trainer.run()
    assert trainer.saved == [4, 8, 10]
    assert "\n1.00 of 2.00 passes, 20:00 left\n" in capsys.readouterr().err


@pytest.mark.parametrize("log_interval", [1, 2, 100])
def test_the_throughput_leaves_out_the_update_that_compiles(log_interval):
    trainer = Counting(
        train_steps=3, log_interval=log_interval, seconds=lambda n: 2 if n > 1 else 60
    )
    trainer.run()
    assert trainer.loop.speed.throughput == 50


def test_a_paced_run_ends_on_time_and_names_its_passes_only_once_they_are_known(capsys):
    trainer = Counting(train_steps=400, log_interval=5, seconds=lambda n: 0.5 if n > 1 else 10)
    trainer.run(pacer=Pacer(0.0, 1.0, first=0, warm_up=5, cooldown=0.6, longest=math.inf))
    assert trainer.now == pytest.approx(55, abs=0.6)
    assert trainer.lengths[-1] == trainer.progress.step == trainer.saved[-1]
    said = set(re.findall(r"(?:of|updates,|makes) (\S+) passes", capsys.readouterr().err))
    assert said == {f"{trainer.progress.step / 5:.2f}"}


def test_a_paced_run_ends_sooner_when_its_text_is_spent():
    trainer = Counting(train_steps=400, seconds=lambda step: 0.01)
    trainer.run(pacer=Pacer(0.0, 1.0, first=0, warm_up=5, cooldown=0.6, longest=70))
    assert trainer.progress.step == pytest.approx(70, abs=1)


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ({"metrics": {3: {"loss_sum": 99.0}}}, "far worse than a guess"),
        ({"metrics": {3: {"skipped_in_a_row": 25}}}, "last 25 updates were not finite"),
        ({"trials": {4: 99.0}}, "far worse than a guess"),
        ({"trials": {4: math.nan, 6: math.nan}}, "not finite"),
    ],
)
def test_a_run_that_diverges_stops_and_saves_no_bad_weights(trouble, cause):
    trainer = Counting(log_interval=1, save_steps=2, **trouble)
    with pytest.raises(UserError, match=f"diverged.*{cause}.*--learning_rate"):
        trainer.run()
    assert trainer.saved == [2]


def test_a_best_that_cannot_be_saved_does_not_replace_the_one_before():
    trainer = Counting(eval_interval=2, trials={4: math.nan})
    trainer.run(valid_losses=[3.0, 1.0, 3.5])
    assert (trainer.progress.best_step, trainer.saved) == (2, [2, 6])


def test_one_ranks_wish_to_save_reaches_all_in_one_exchange_a_step():
    trainer = Counting(backend=BesideAnotherRank({2: (0, 1)}))
    assert trainer.run() == 0
    assert (trainer.saved, trainer.backend.exchanges) == ([2, 6], 6)


@pytest.mark.parametrize("number", STOP_SIGNALS)
def test_a_signal_stops_one_run_and_not_the_next(number):
    before = list(map(signal.getsignal, STOP_SIGNALS))
    stopped = Counting(signals={2: number})
    assert stopped.run() == number and stopped.saved == stopped.logged == [2]
    assert list(map(signal.getsignal, STOP_SIGNALS)) == before
    assert Counting().run() == 0


def test_of_two_signals_the_first_ranks_counts():
    backend = BesideAnotherRank({2: (signal.SIGTERM, 0)})
    assert Counting(signals={2: signal.SIGINT}, backend=backend).run() == signal.SIGINT


def test_an_ignored_hang_up_stays_ignored(request):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    trainer = Counting(signals={2: signal.SIGHUP})
    assert trainer.run() == 0 and trainer.saved == [6]


def test_off_the_main_thread():
    trainer = Counting()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(trainer.run).result() == 0
    assert trainer.saved == [6]
