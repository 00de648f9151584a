"""When the training loop logs, validates, saves and stops. A mock trainer only counts its steps."""

import concurrent.futures
import itertools
import math
import re
import signal
from types import SimpleNamespace

import numpy as np
import pytest

from transformer_xl import main
from transformer_xl.config.training_options import TrainConfig
from transformer_xl.data_utils import Batch
from transformer_xl.distributed.backend import DistributedBackend
from transformer_xl.system.console import start_logging
from transformer_xl.system.errors import UserError
from transformer_xl.training import monitor, pacing, saver
from transformer_xl.training.hooks import Hooks
from transformer_xl.training.pacing import Pacer, TimeBudget
from transformer_xl.training.reporter import Reporter
from transformer_xl.training.step import Metrics, Progress

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
HEALTHY = Metrics(2.0, 1.0, 2.0, 1.0, 1.0, 0.0, 0.0, 0.0)
BATCH = Batch(np.zeros(100), np.zeros(100))
ONE_MINUTE = TimeBudget(started=0.0, minutes=1.0, warmup_steps=5, cooldown=0.6)


class BesideAnotherRank(DistributedBackend):
    """`requests` has the other rank's signal and its wish to save, by step."""

    def __init__(self, requests):
        super().__init__()
        self.requests = requests
        self.exchanges = 0

    def gather(self, array):
        self.exchanges += 1
        return np.stack([array, np.array(self.requests.get(self.exchanges, (0, 0)), array.dtype)])


class MockTrainer:
    """Step n takes `seconds(n)` on a mock clock. An epoch is five steps.

    By step, `signals` are raised, `metrics` replace healthy ones, and `losses_at_save` replace the
    loss that decides whether the weights are fit to be saved.
    """

    learning_rate = 0.1
    scales_loss = False
    model = SimpleNamespace(config=SimpleNamespace(vocab_size=50))

    def __init__(
        self,
        *,
        backend=None,
        seconds=lambda step: 1,
        signals=(),
        metrics=(),
        losses_at_save=(),
        **flags,
    ):
        self.train_config = TrainConfig(**{"train_steps": 6} | flags)
        self.progress = Progress(self.train_config.train_steps)
        self.backend = backend or DistributedBackend()
        self._seconds = seconds
        self._signals = dict(signals)
        self._metrics = dict(metrics)
        self._losses_at_save = dict(losses_at_save)
        self.now = 0.0
        self.saved = []
        self.logged = []
        self.recorded_flags = []

    def train_step(self, micro_batches, upcoming):
        self.progress.step += 1
        self.progress.micro_batches_read += len(micro_batches)
        self.now += self._seconds(self.progress.step)
        if self.progress.step in self._signals:
            signal.raise_signal(self._signals[self.progress.step])

    def read_metrics(self, reset_loss=False):
        return HEALTHY._replace(**self._metrics.get(self.progress.step, {}))

    def loss_with_current_weights(self):
        return self._losses_at_save.get(self.progress.step, 2.0)

    def train(self, valid_losses=(), budget=None):
        """Runs the real loop, and returns the signal that stopped it."""
        start_logging()
        clock = SimpleNamespace(time=self._time, monotonic=self._time, perf_counter=self._time)
        with pytest.MonkeyPatch.context() as patch:
            for module in (monitor, pacing, saver):
                patch.setattr(module, "time", clock)
            self.monitor = monitor.Monitor(
                self,
                Reporter(),
                self._record,
                micro_batches_per_epoch=5,
                length_is_fixed=not budget,
            )
            hooks = Hooks(
                self.monitor,
                saver.Saver(self, lambda: self.saved.append(self.progress.step)),
                Pacer(self, budget, self.recorded_flags.append) if budget else None,
            )
            inputs = itertools.repeat(main.StepInput([BATCH], BATCH))
            return main.training_loop(self, inputs, iter(valid_losses).__next__, hooks)

    def _record(self, step, figures):
        if "train_loss" in figures:
            self.logged.append(step)

    def _time(self):
        return self.now


def slow_first_step(step):
    return 10 if step == 1 else 0.5


# What is due when.


def test_it_logs_at_each_interval_and_at_the_end():
    trainer = MockTrainer(train_steps=10, log_interval=4)
    assert trainer.train() == 0
    assert trainer.logged == [4, 8, 10]


def test_it_saves_at_each_interval_at_each_best_validation_and_at_the_end():
    trainer = MockTrainer(train_steps=10, save_steps=7, eval_interval=3)
    trainer.train(valid_losses=[3.0, 3.5, 2.0, 2.5])
    assert trainer.saved == [3, 7, 9, 10]
    assert (trainer.progress.best_step, trainer.progress.best_loss) == (9, 2.0)


def test_it_saves_every_fifteen_minutes():
    trainer = MockTrainer(train_steps=10, seconds=lambda step: 240)
    trainer.train()
    assert trainer.saved == [4, 8, 10]


def test_one_ranks_wish_to_save_reaches_all_in_one_exchange_for_each_step():
    trainer = MockTrainer(backend=BesideAnotherRank({2: (0, 1)}))
    trainer.train()
    assert trainer.saved == [2, 6]
    assert trainer.backend.exchanges == 6


def test_patience_finishes_a_run_with_a_log_line_and_a_save(capsys):
    trainer = MockTrainer(train_steps=99, eval_interval=2, patience=2)
    assert trainer.train(valid_losses=[3.0, 3.1, 2.0, 2.1, 2.0]) == 0
    assert trainer.logged == [10]
    assert trainer.saved == [2, 6, 10]
    assert "Finished early, at step 10" in capsys.readouterr().err


# What it says.


def test_it_tells_the_epochs_and_the_time_left(capsys):
    MockTrainer(train_steps=10, log_interval=5, seconds=lambda step: 240).train()
    assert "\n1.00 of 2.00 passes, 20:00 left\n" in capsys.readouterr().err


@pytest.mark.parametrize("log_interval", [1, 2, 100])
def test_the_throughput_leaves_out_the_step_that_compiles(log_interval):
    trainer = MockTrainer(train_steps=3, log_interval=log_interval, seconds=slow_first_step)
    trainer.train()
    assert trainer.monitor.throughput == 200


# A length that the clock sets.


def test_a_timed_run_ends_with_time_left_for_its_closing():
    trainer = MockTrainer(train_steps=400, seconds=slow_first_step)
    trainer.train(budget=ONE_MINUTE)
    assert trainer.now == pytest.approx(60 - pacing.CLOSING_SECONDS, abs=0.6)
    assert trainer.recorded_flags[-1]["train_steps"] == trainer.progress.step == trainer.saved[-1]


def test_a_timed_run_leaves_time_for_a_long_final_validation():
    trainer = MockTrainer(train_steps=400, seconds=slow_first_step)
    trainer.train(budget=ONE_MINUTE._replace(final_validation_steps=20))
    assert trainer.now == pytest.approx(50 - pacing.CLOSING_SECONDS, abs=0.6)


def test_a_timed_run_trains_for_a_third_of_its_time_however_long_the_rest_takes():
    trainer = MockTrainer(train_steps=400, seconds=lambda step: 50 if step == 1 else 0.5)
    trainer.train(budget=ONE_MINUTE._replace(final_validation_steps=100))
    assert trainer.now == pytest.approx(50.5 + 20, abs=0.6)


def test_a_timed_run_names_its_epochs_only_once_they_are_known(capsys):
    trainer = MockTrainer(train_steps=400, log_interval=5, seconds=slow_first_step)
    trainer.train(budget=ONE_MINUTE)
    log = capsys.readouterr().err
    epochs = f"{trainer.progress.step / 5:.2f}"
    assert set(re.findall(r"of (\S+) passes", log)) == {epochs}
    assert f"The length is settled: {trainer.progress.step} updates, {epochs} passes\n" in log


def test_a_timed_run_ends_sooner_at_its_limit_of_epochs():
    trainer = MockTrainer(train_steps=400, seconds=lambda step: 0.01)
    trainer.train(budget=ONE_MINUTE._replace(max_steps=70))
    assert trainer.progress.step == pytest.approx(70, abs=1)


AUTOS_INTERVALS = ("log_interval", "eval_interval")


def validations_of(trainer, budget):
    """Trains with a falling validation loss, and returns the number of validations."""
    trainer.train(valid_losses=itertools.count(0, -1), budget=budget)
    return 1 - trainer.progress.best_loss


def test_a_run_that_is_longer_than_planned_still_logs_and_validates_as_often():
    trainer = MockTrainer(train_steps=20, log_interval=1, eval_interval=2, seconds=lambda step: 1)
    budget = ONE_MINUTE._replace(minutes=10, planned_intervals=AUTOS_INTERVALS)
    assert validations_of(trainer, budget) == pytest.approx(10, abs=2)
    assert len(trainer.logged) == pytest.approx(20, abs=4)
    assert trainer.recorded_flags[-1]["eval_interval"] == 60


def test_a_run_that_is_short_of_time_validates_less_often():
    trainer = MockTrainer(train_steps=200, eval_interval=20, seconds=lambda step: 0.1)
    budget = ONE_MINUTE._replace(minutes=0.3, planned_intervals=AUTOS_INTERVALS)
    assert validations_of(trainer, budget) <= 4


def test_a_run_that_has_time_to_spare_validates_as_planned():
    trainer = MockTrainer(train_steps=200, eval_interval=20, seconds=lambda step: 0.1)
    budget = ONE_MINUTE._replace(max_steps=200, planned_intervals=AUTOS_INTERVALS)
    assert validations_of(trainer, budget) == 10


def test_intervals_that_the_user_gave_never_change():
    trainer = MockTrainer(train_steps=20, eval_interval=2, seconds=lambda step: 1)
    assert validations_of(trainer, ONE_MINUTE) == math.ceil(trainer.progress.step / 2)


# Divergence.


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ({"metrics": {3: {"loss_sum": 99.0}}}, "far worse than random guessing"),
        ({"metrics": {3: {"skipped_in_a_row": 25}}}, "last 25 steps were not finite"),
        ({"losses_at_save": {4: 99.0}}, "far worse than random guessing"),
        ({"losses_at_save": {4: math.nan, 6: math.nan}}, "not finite"),
    ],
)
def test_a_run_that_diverges_stops_and_saves_no_bad_weights(trouble, cause):
    trainer = MockTrainer(log_interval=1, save_steps=2, **trouble)
    with pytest.raises(UserError, match=f"diverged.*{cause}.*--learning_rate"):
        trainer.train()
    assert trainer.saved == [2]


def test_a_best_step_that_cannot_be_saved_does_not_replace_the_one_before():
    trainer = MockTrainer(eval_interval=2, losses_at_save={4: math.nan})
    trainer.train(valid_losses=[3.0, 1.0, 3.5])
    assert trainer.progress.best_step == 2
    assert trainer.saved == [2, 6]


# Signals.


@pytest.mark.parametrize("number", STOP_SIGNALS)
def test_a_signal_stops_the_run_with_a_log_line_and_a_save(number):
    trainer = MockTrainer(signals={2: number})
    assert trainer.train() == number
    assert trainer.saved == trainer.logged == [2]


def test_a_signal_does_not_outlast_its_run():
    handlers = list(map(signal.getsignal, STOP_SIGNALS))
    MockTrainer(signals={2: signal.SIGTERM}).train()
    assert list(map(signal.getsignal, STOP_SIGNALS)) == handlers
    assert MockTrainer().train() == 0


def test_a_signal_during_the_last_step_lets_the_run_finish():
    assert MockTrainer(signals={6: signal.SIGTERM}).train() == 0


def test_of_two_signals_the_first_ranks_counts():
    backend = BesideAnotherRank({2: (signal.SIGTERM, 0)})
    assert MockTrainer(signals={2: signal.SIGINT}, backend=backend).train() == signal.SIGINT


def test_an_ignored_hang_up_stays_ignored(request):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    trainer = MockTrainer(signals={2: signal.SIGHUP})
    assert trainer.train() == 0
    assert trainer.saved == [6]


def test_the_loop_runs_off_the_main_thread():
    trainer = MockTrainer()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert pool.submit(trainer.train).result() == 0
    assert trainer.saved == [6]
