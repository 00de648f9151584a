"""The original's own numbers, through the original's own command line."""

import numpy as np
import pytest
import reference_cases as cases
from support import as_flags, report_rows, run_here, shared


@pytest.mark.parametrize(
    ("model", "case", "execution"),
    [(*case, "auto") for case in cases.EVAL_CASES] + [("div_val_2", 1, "xla")],
)
def test_each_tokens_loss(model, case, execution, tmp_path):
    expected, folder = cases.expected(model, "eval", case), shared(f"reference/{model}")
    flags = as_flags(
        **expected["flags"],
        eval_split="test",
        eval_ckpt_path=folder / "model.ckpt",
        token_losses=tmp_path / "losses.npy",
        raport_file=tmp_path / "report.json",
        execution=execution,
    )
    run_here("--do_train=False", "--do_eval=True", *cases.model_flags(model), *flags)

    losses = np.load(tmp_path / "losses.npy")
    np.testing.assert_allclose(losses, np.load(folder / expected["nll"]), rtol=0, atol=1e-4)
    summary = report_rows(tmp_path / "report.json")[-1]["data"]
    assert summary["eval_loss"] == pytest.approx(expected["loss"], abs=2e-5)
    assert summary["eval_tokens"] == expected["tokens"]


@pytest.mark.parametrize(
    ("model", "case", "flag"),
    [(*case, "--execution=auto") for case in cases.TRAIN_CASES]
    + [
        ("div_val_2", 0, "--execution=xla"),
        ("full_softmax", 0, "--nojit_optimizer"),
    ],
)
def test_eight_updates(model, case, flag, tmp_path):
    expected = cases.expected(model, "train", case)
    run_here(*cases.train_flags(model, case, tmp_path), flag)

    cases.assert_trained_weights(model, case, tmp_path)
    steps = [row["data"] for row in report_rows(tmp_path / "report.json") if row["step"]]
    losses = np.mean(expected["chunk_losses"], axis=1)
    np.testing.assert_allclose([step["train_loss"] for step in steps], losses, rtol=0, atol=2e-5)
    np.testing.assert_allclose([s["grad_norm"] for s in steps], expected["grad_norm"], rtol=1e-4)
    # The line for step N shows the rate of the next update.
    np.testing.assert_allclose([s["lr"] for s in steps[:-1]], expected["lr"][1:], rtol=1e-5)
