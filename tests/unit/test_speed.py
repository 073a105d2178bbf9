"""What is timed, and when a drop in speed closes the gate."""

import random
import time
from types import SimpleNamespace

import pytest

from conformance.cli import main
from conformance.history.slowdown import MEASURES, slowdown
from conformance.worker.model import stopwatch
from conformance.worker.protocol.placement import Timing
from tests.support.run_folders import case, write_run


def timed(monkeypatch, is_warm=True, compiles=False, tokens=11):
    """A generation on a made-up clock: 5 s for the first token, and 2 s for each later one."""
    clock, graphs = [100.0], [0]
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: clock[0])
    stack = SimpleNamespace(kind="cuda", has_its_model_already=False, shares_torchs_cards=True)
    stack.has_the_process_alone = True
    stack.backend = SimpleNamespace(is_lazy=False, reset_peak_memory=int, peak_memory=lambda: 7)
    stack.compilations, stack.synchronize = lambda: graphs[0], lambda model: None
    model = SimpleNamespace(prepare_inputs_for_generation=time.time)
    watch = stopwatch.Stopwatch(stack)
    watch.is_warm = is_warm
    with watch.lap(model) as lap:
        for step in range(tokens):
            model.prepare_inputs_for_generation()
            clock[0] += 2 if step else 5
        graphs[0] += compiles
        lap.tokens = tokens
    assert model.prepare_inputs_for_generation is time.time
    return watch.take()


def test_the_first_token_is_timed_apart_from_the_rest(monkeypatch):
    timing = timed(monkeypatch)
    assert (timing.first_token_seconds, timing.tokens_per_second, timing.peak_bytes) == (5, 0.5, 7)


@pytest.mark.parametrize("flaw", [{"is_warm": False}, {"compiles": True}, {"tokens": 3}])
def test_a_cold_compiling_or_short_generation_is_not_timed(monkeypatch, flaw):
    assert timed(monkeypatch, **flaw) is None


def gate(tmp_path, capsys, rates, *flag):
    for day, rate in enumerate(rates, 1):
        timed_case = case(check="generate", speed=Timing(tokens_per_second=rate))
        tonight = write_run(tmp_path, day, timed_case)
    status = main(["gate", str(tonight), "--baseline", str(tmp_path), *flag])
    return status, capsys.readouterr().out


@pytest.mark.parametrize(
    ("rates", "limit", "status", "words"),
    [
        ([100, 101, 99, 100, 80], "10%", 1, "m in bf16 is slower. Its speed fell by 20%, from 100"),
        ([100, 101, 99, 100, 80], "0.5", 1, "25% more time"),
        ([100, 100, 100, 100, 99], "0.5", 1, "1.01% more time, where 0.5% is allowed"),
        ([100, 100, 100, 100, 99.6], "0.5%", 0, "0 of 1 timed cell slower"),
        ([100, 101, 99, 100, 80], "30", 0, "0 of 1 timed cell slower"),
        ([100, 125, 85, 110, 80], "10", 0, "0 of 1 timed cell slower"),
        ([100, 101, 99, 100, 200], "10", 0, "0 of 1 timed cell slower"),
        ([100, 100, 10], "10", 0, "1 more not judged: the baseline has under 3 nights"),
    ],
)
def test_a_drop_must_exceed_both_the_limit_and_the_cells_noise(
    tmp_path, capsys, rates, limit, status, words
):
    found, said = gate(tmp_path, capsys, rates, "--max-slowdown", limit)
    assert (found, words in said) == (status, True), said


def test_without_the_flag_speed_decides_nothing(tmp_path, capsys):
    assert gate(tmp_path, capsys, [100, 100, 100, 1])[0] == 0


@pytest.mark.parametrize("noise", [0.02, 0.1])
def test_noise_alone_rarely_closes_the_gate_and_half_the_speed_mostly_does(noise):
    chance = random.Random(0)

    def rate_of_alarms(pace):
        def night(factor=1.0):
            return Timing(tokens_per_second=factor * chance.lognormvariate(0, noise))

        trials = ([night() for _ in range(10)] for _ in range(1000))
        return sum(bool(slowdown(MEASURES[0], each, night(pace), 0.1)) for each in trials) / 1000

    assert rate_of_alarms(1.0) < 0.01
    assert rate_of_alarms(0.5) > 0.9
