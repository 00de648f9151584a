"""NVIDIA's command line gives the numbers that NVIDIA's release gave. See reference_cases.py."""

from typing import NamedTuple

import numpy as np
import pytest
import reference_cases as cases
from running import slow, soak
from support import as_flags, report_rows, reported, run_here, shared

from transformer_xl.system import startup

# A GPU adds in another order, and has its own exp and sqrt. A position or a window that is off by
# one still misses these tolerances by a factor of ten.
GPU_TOLERANCES = cases.Tolerances(token_loss=5e-4, mean_loss=1e-4, weight=1e-4, norm=5e-4)
TOLERANCES = GPU_TOLERANCES if startup.has_gpu() else cases.Tolerances()
EXACT_PRODUCTS = "--notf32"  # Otherwise tensor cores round float32 to three digits.


class Setup(NamedTuple):
    """A reference case, and a flag that chooses which of our code computes it."""

    model: str
    case: int
    flag: str

    def __str__(self):
        return f"{self.model}-{self.case}-{self.flag}"


def with_the_gpus_code(all_cases):
    """On a CPU, --execution=xla runs the GPU's code. Only one model's cases are quick tests."""
    if startup.has_gpu():
        return []
    setups = [Setup(model, case, "--execution=xla") for model, case in all_cases]
    return [setup if setup.model == "div_val_2" else soak(setup) for setup in setups]


def with_three_cpu_workers(all_cases):
    """Three workers get unequal parts of the batch. Most of these cases are soak tests."""
    slow_cases = [("base_like", 2), ("div_val_2", 0)]
    return [
        (slow if case in slow_cases else soak)(Setup(*case, "--shares=3")) for case in all_cases
    ]


# Evaluation.

EVALUATION_SETUPS = [
    *(Setup(model, case, "--execution=auto") for model, case in cases.EVAL_CASES),
    *with_the_gpus_code(cases.EVAL_CASES),
]


class Evaluated(NamedTuple):
    expected: dict  # NVIDIA's results.
    expected_token_losses: np.ndarray
    summary: dict  # The last row of our report.
    token_losses: np.ndarray


def evaluate(model, case, folder, *more_flags):
    """Evaluates a reference model's checkpoint on the test split, and writes into `folder`."""
    expected = cases.expected(model, "eval", case)
    reference = shared(f"reference/{model}")
    flags = as_flags(
        **expected["flags"],
        eval_split="test",
        eval_ckpt_path=reference / "model.ckpt",
        token_losses=folder / "losses.npy",
        raport_file=folder / "report.json",
    )
    run_here("--do_train=False", "--do_eval=True", *cases.model_flags(model), *flags, *more_flags)
    return Evaluated(
        expected=expected,
        expected_token_losses=np.load(reference / expected["nll"]),
        summary=report_rows(folder / "report.json")[-1]["data"],
        token_losses=np.load(folder / "losses.npy"),
    )


@pytest.fixture(scope="module", params=EVALUATION_SETUPS, ids=str)
def evaluated(request, tmp_path_factory):
    model, case, flag = request.param
    return evaluate(model, case, tmp_path_factory.mktemp("eval"), flag, EXACT_PRODUCTS)


def test_evaluation_gives_nvidias_loss_for_each_token(evaluated):
    np.testing.assert_allclose(
        evaluated.token_losses, evaluated.expected_token_losses, rtol=0, atol=TOLERANCES.token_loss
    )


def test_evaluation_reports_nvidias_mean_loss(evaluated):
    expected = evaluated.expected["loss"]
    assert evaluated.summary["eval_loss"] == pytest.approx(expected, abs=TOLERANCES.mean_loss)


def test_evaluation_reports_nvidias_number_of_tokens(evaluated):
    assert evaluated.summary["eval_tokens"] == evaluated.expected["tokens"]


# Eight steps of training.

TRAINING_SETUPS = [
    *(Setup(model, case, "--shares=0") for model, case in cases.TRAIN_CASES),
    *with_the_gpus_code(cases.TRAIN_CASES),
    *with_three_cpu_workers(cases.TRAIN_CASES),
    soak(Setup("full_softmax", 0, "--nojit_optimizer")),
]


class ReferenceRun:
    """Trains a reference case into `folder`. `expected` has NVIDIA's results."""

    def __init__(self, model, case, folder, *more_flags):
        self.model = model
        self.case = case
        self.folder = folder
        self.expected = cases.expected(model, "train", case)
        # NVIDIA's results have the loss of each micro-batch. The log has their mean for each step.
        self.expected_losses = np.mean(self.expected["chunk_losses"], axis=1)
        run_here(*cases.train_flags(model, case, folder), *more_flags)

    def logged(self, figure):
        """Returns a figure's value in each step."""
        return list(reported(self.folder / "report.json", figure).values())


@pytest.fixture(scope="module", params=TRAINING_SETUPS, ids=str)
def trained(request, tmp_path_factory):
    model, case, flag = request.param
    return ReferenceRun(model, case, tmp_path_factory.mktemp("train"), flag, EXACT_PRODUCTS)


def test_training_ends_with_nvidias_weights(trained):
    cases.assert_trained_weights(trained.model, trained.case, trained.folder, TOLERANCES.weight)


def test_each_step_has_nvidias_loss(trained):
    np.testing.assert_allclose(
        trained.logged("train_loss"), trained.expected_losses, rtol=0, atol=TOLERANCES.mean_loss
    )


def test_each_step_has_nvidias_gradient_norm(trained):
    expected = trained.expected["grad_norm"]
    np.testing.assert_allclose(trained.logged("grad_norm"), expected, rtol=TOLERANCES.norm)


def test_each_step_logs_nvidias_learning_rate_of_the_next_step(trained):
    np.testing.assert_allclose(trained.logged("lr")[:-1], trained.expected["lr"][1:], rtol=1e-5)


# TF32 and float16, which GPUs train in. Both keep 11 bits of each factor, so only means stay close.

GPU_PRECISIONS = ["--tf32", "--amp --amp_dtype=float16"]


@pytest.mark.soak
@pytest.mark.parametrize("precision", GPU_PRECISIONS)
def test_evaluation_in_a_gpus_precision_stays_near_nvidias_mean_loss(precision, tmp_path):
    evaluated = evaluate("base_like", 0, tmp_path, "--execution=xla", *precision.split())
    assert evaluated.summary["eval_loss"] == pytest.approx(evaluated.expected["loss"], abs=2e-3)


@pytest.mark.soak
@pytest.mark.parametrize("precision", GPU_PRECISIONS)
def test_training_in_a_gpus_precision_stays_near_nvidias_losses(precision, tmp_path):
    run = ReferenceRun("base_like", 1, tmp_path, "--execution=xla", *precision.split())
    np.testing.assert_allclose(run.logged("train_loss"), run.expected_losses, rtol=0, atol=5e-3)
