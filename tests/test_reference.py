"""The original's own numbers, through the original's own command line."""

import numpy as np
import pytest
import reference_cases as cases
from running import soak
from support import as_flags, report_rows, run_here, shared

from transformer_xl.system import startup

# `--execution=xla` forces the GPU's path. This model runs it every time, and the rest under soak.
ALWAYS_ON_XLA = "div_val_2"
IN_SHARES = [("base_like", 2), ("div_val_2", 0)]  # Likewise; 3 shares are of unequal size.
# A GPU adds up in another order, and has its own exp and sqrt. A position or a window that is off
# by one still misses these ten times over.
ON_A_GPU = cases.Tolerances(token_loss=5e-4, mean_loss=1e-4, weight=1e-4, norm=5e-4)
TOLERANCES = ON_A_GPU if startup.has_gpu() else cases.Tolerances()
EXACT_PRODUCTS = "--notf32"  # Tensor cores would round float32 to three digits.


def on_both_paths(all_cases, plain="--execution=auto"):
    forced = [(*case, "--execution=xla") for case in all_cases]
    forced = [case if case[0] == ALWAYS_ON_XLA else soak(*case) for case in forced]
    return [(*case, plain) for case in all_cases] + forced * (not startup.has_gpu())


def evaluate(model, case, out, *more):
    """Returns what the original found, each token's loss, and the report's summary."""
    expected, folder = cases.expected(model, "eval", case), shared(f"reference/{model}")
    flags = as_flags(
        **expected["flags"],
        eval_split="test",
        eval_ckpt_path=folder / "model.ckpt",
        token_losses=out / "losses.npy",
        raport_file=out / "report.json",
    )
    run_here("--do_train=False", "--do_eval=True", *cases.model_flags(model), *flags, *more)
    expected["nll"] = np.load(folder / expected["nll"])
    return expected, np.load(out / "losses.npy"), report_rows(out / "report.json")[-1]["data"]


def train(model, case, out, *more):
    """Returns what the original found, and the report's figures for each update."""
    run_here(*cases.train_flags(model, case, out), *more)
    steps = [row["data"] for row in report_rows(out / "report.json") if row["step"]]
    figures = {name: [step[name] for step in steps] for name in ("train_loss", "grad_norm", "lr")}
    expected = cases.expected(model, "train", case)
    return expected | {"losses": np.mean(expected["chunk_losses"], axis=1)}, figures


@pytest.mark.parametrize(("model", "case", "flag"), on_both_paths(cases.EVAL_CASES))
def test_each_tokens_loss(model, case, flag, tmp_path):
    expected, losses, summary = evaluate(model, case, tmp_path, flag, EXACT_PRODUCTS)
    np.testing.assert_allclose(losses, expected["nll"], rtol=0, atol=TOLERANCES.token_loss)
    assert summary["eval_loss"] == pytest.approx(expected["loss"], abs=TOLERANCES.mean_loss)
    assert summary["eval_tokens"] == expected["tokens"]


@pytest.mark.parametrize(
    ("model", "case", "flag"),
    [
        *on_both_paths(cases.TRAIN_CASES, "--shares=0"),
        *(pytest.param(*case, "--shares=3", marks=pytest.mark.slow) for case in IN_SHARES),
        *(soak(*case, "--shares=3") for case in cases.TRAIN_CASES if case not in IN_SHARES),
        soak("full_softmax", 0, "--nojit_optimizer"),
    ],
)
def test_eight_updates(model, case, flag, tmp_path):
    expected, ours = train(model, case, tmp_path, flag, EXACT_PRODUCTS)
    cases.assert_trained_weights(model, case, tmp_path, TOLERANCES.weight)
    close = np.testing.assert_allclose
    close(ours["train_loss"], expected["losses"], rtol=0, atol=TOLERANCES.mean_loss)
    close(ours["grad_norm"], expected["grad_norm"], rtol=TOLERANCES.norm)
    close(ours["lr"][:-1], expected["lr"][1:], rtol=1e-5)  # Step N's line has the next rate.


@pytest.mark.soak
@pytest.mark.parametrize("flags", ["--tf32", "--amp --amp_dtype=float16"])
def test_the_precisions_that_gpus_train_in(flags, tmp_path):
    """Both keep 11 bits of each factor, so only means stay close."""
    more = ["--execution=xla", *flags.split()]
    expected, _, summary = evaluate("base_like", 0, tmp_path, *more)
    assert summary["eval_loss"] == pytest.approx(expected["loss"], abs=2e-3)
    expected, ours = train("base_like", 1, tmp_path / "trained", *more)
    np.testing.assert_allclose(ours["train_loss"], expected["losses"], rtol=0, atol=5e-3)
