"""The speed meter, the report file, and the targets of a run."""

import json
import math

import pytest

from transformer_xl.config.command_settings import ReportConfig
from transformer_xl.exp_utils import Report, SpeedMeter, exit_status


@pytest.mark.parametrize(
    ("seconds", "counted_seconds"),
    [([9, 5, 2, 1], [2, 1]), ([9, 5], [5]), ([9], [9])],
)
def test_the_speed_leaves_out_as_much_of_the_warm_up_as_it_can(seconds, counted_seconds):
    meter = SpeedMeter(warm_up=2)
    for index, duration in enumerate(seconds):
        meter.add(100, duration, compiled=index == 0)
    assert meter.seconds == counted_seconds
    assert meter.throughput == 100 * len(counted_seconds) / sum(counted_seconds)


def test_a_report_writes_null_for_a_value_that_is_not_finite(tmp_path):
    Report(tmp_path / "report").log(7, {"loss": math.nan, "lr": 0.5})
    row = json.loads((tmp_path / "report").read_text().removeprefix("DLLL "))
    assert (row["step"], row["data"]) == (7, {"loss": None, "lr": 0.5})


@pytest.mark.parametrize(("loss", "status"), [(math.log(9), 0), (math.log(11), 3), (math.nan, 3)])
def test_a_perplexity_above_the_target_gives_status_3(loss, status):
    assert exit_status(ReportConfig(target_perplexity=10), loss, throughput=None) == status
