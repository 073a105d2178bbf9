"""The estimate in the progress bar."""

import pytest

from conformance.plugin import time_left
from tests.support.run_folders import case


@pytest.mark.parametrize("processes", [1, 4])
def test_each_check_costs_what_it_did_in_earlier_cells(monkeypatch, processes):
    costs, clock = {"load": 40.0, "decode": 8.0, "long": 100.0, "chat": 2.0}, [0.0]
    monkeypatch.setattr(time_left.time, "monotonic", lambda: clock[0])
    left = time_left.TimeLeft([*costs] * 30)
    assert str(left) == ""
    for check in [*costs] * 20:
        clock[0] += costs[check] / processes
        left.add(case(check=check, seconds=costs[check]))
    assert left.seconds == pytest.approx(10 * 150 / processes, rel=0.05)
