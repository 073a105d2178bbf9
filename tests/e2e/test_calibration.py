"""The quick subset of the calibration: the dense miniature, in the coarsest dtype."""

import pytest

from benchmarks.calibration import OURS, report, subjects, trials_of
from benchmarks.common import ON_THE_CPU


@pytest.mark.slow
def test_every_fault_is_caught_and_no_variant_is(tmp_path):
    ((dtype, subject),) = subjects("llama-mini", ["bf16"], ON_THE_CPU, tmp_path)
    trials = list(trials_of("llama-mini", dtype, subject))
    assert sum(trial.faulty for trial in trials) >= 20
    assert sum(not trial.faulty for trial in trials) >= 8
    assert [trial for trial in trials if trial.flagged[OURS] != trial.faulty] == []
    assert "| 5% |" in report(trials, {("llama-mini", dtype): 0.05})
