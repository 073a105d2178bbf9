"""Faults of a real llama-server that only a reply's later steps, or a whole prefill, can show."""

import contextlib
import random
import re
import sys

import pytest

from benchmarks.servers.proxy import Fault, proxy
from tests.support.llama import llama_server, needs_llama_server, tiny_checkpoint, tiny_gguf
from tests.support.running import COMMAND, execute, run_matrix

pytestmark = needs_llama_server
FORCED = ("decode", "long", "repeat", "shapes", "concurrent")


def disturb(steps):
    noise = random.Random(0)
    for step in steps:
        for each in step["top_logprobs"][1:]:
            each["logprob"] -= noise.random()


class OnOwnRoute(Fault):
    def reply(self, call, reply):
        if call.path == "/completion":
            self.spoil(reply, reply.get("completion_probabilities", []))
        return reply


class WrongAfterSixteenTokens(OnOwnRoute):
    def spoil(self, reply, steps):
        disturb(steps[16:])


class WrongPrefill(OnOwnRoute):
    """Wrong where it computes a few tokens more than a multiple of 128 at once."""

    def spoil(self, reply, steps):
        computed = reply["timings"]["prompt_n"]
        if computed > 128 and computed % 128 in (1, 40):
            disturb(steps)


class WrongToken(OnOwnRoute):
    def spoil(self, reply, steps):
        if len(reply["tokens"]) == len(steps) > 20:
            reply["tokens"][20] = steps[20]["id"] = steps[20]["top_logprobs"][5]["id"]


class CachesAnyway(WrongPrefill):
    def request(self, call):
        call.body.pop("cache_prompt", None)


class CountsNothing(OnOwnRoute):
    def spoil(self, reply, steps):
        del reply["timings"]


class ScoresOnlyFirstTokens(OnOwnRoute):
    def spoil(self, reply, steps):
        for step in steps[1:]:
            step["top_logprobs"] = []


class WrongWhereUnscored(WrongToken):
    """As if speculation had accepted a wrong draft, of which llama-server gives no scores."""

    def spoil(self, reply, steps):
        super().spoil(reply, steps)
        for step in steps[20:21]:
            step["top_logprobs"] = []


class Unscored(Fault):
    def request(self, call):
        call.body.pop("logprobs", None)


class UnscoredAndWrongLater(Unscored):
    def reply(self, call, reply):
        if len(reply.get("tokens", [])) > 20:
            reply["tokens"][20] += 1
        return reply


TARGETS = {
    "healthy": (Fault, FORCED),
    "late": (WrongAfterSixteenTokens, ("decode", "long", "repeat", "concurrent")),
    "prefill": (WrongPrefill, ("long", "shapes")),
    "token": (WrongToken, ("decode",)),
    "draft": (WrongWhereUnscored, ("decode",)),
}
HIDING = {  # servers that show less
    "caches": (CachesAnyway, ("shapes",)),
    "uncounted": (CountsNothing, ("long",)),
    "firsts": (ScoresOnlyFirstTokens, ("decode",)),
    "unscored": (Unscored, ("decode",)),
    "unscoredlate": (UnscoredAndWrongLater, ("decode",)),
}


@pytest.fixture(scope="module")
def proxies():
    with llama_server(tiny_gguf()) as url, contextlib.ExitStack() as stack:
        kinds = (TARGETS | HIDING).items()
        yield {name: stack.enter_context(proxy(url, kind())) for name, (kind, _) in kinds}


def run_on(targets, proxies, folder):
    matrix = f'dtypes = ["fp16"]\nlengths = [256]\n[models.tiny]\nsource = "{tiny_checkpoint()}"\n'
    for name in targets:
        matrix += f'[targets.{name}]\ndevice = "cpu"\nstack = "openai"\n'
        matrix += f'options.url = "{proxies[name].url}"\n'
    cases = [f"{check}[tiny-{name}-" for name, (_, checks) in targets.items() for check in checks]
    return run_matrix(folder, matrix, "-k", " or ".join(cases))


@pytest.fixture(scope="module")
def served(proxies, tmp_path_factory):
    return run_on(TARGETS, proxies, tmp_path_factory.mktemp("later"))


@pytest.fixture(scope="module")
def hiding(proxies, tmp_path_factory):
    return run_on(HIDING, proxies, tmp_path_factory.mktemp("hiding"))


@pytest.mark.parametrize("check", FORCED)
def test_most_steps_of_a_healthy_server_are_later_ones(served, check):
    case = served.case(target="healthy", check=check)
    assert (case["verdict"], case["evidence"], case["gaps"]) == ("pass", "logits", []), case
    later, steps = re.search(r"(\d+) of (\d+) steps came from inside", case["message"]).groups()
    assert int(later) > (0.6 if check == "shapes" else 0.85) * int(steps)


@pytest.mark.parametrize("check", TARGETS["late"][1])
def test_a_fault_after_the_sixteenth_token_is_red(served, check):
    case = served.case(target="late", check=check)
    assert (case["verdict"], case["cause"]) == ("fail", "mismatch"), case
    assert "explain" in case["advice"]
    assert "module" not in case["advice"]


@pytest.mark.parametrize(
    ("check", "where"), [("long", "a prompt of 296"), ("shapes", "prompt length 129, 257.")]
)
def test_a_fault_in_prefill_is_red(served, check, where):
    case = served.case(target="prefill", check=check)
    assert (case["verdict"], case["cause"]) == ("fail", "mismatch"), case
    assert where in case["message"]


@pytest.mark.slow
def test_a_cache_that_hides_that_fault_is_a_gap(hiding):
    case = hiding.case(target="caches")
    assert case["verdict"] == "pass", case
    assert "from its prefix cache, though it was asked not to" in " ".join(case["gaps"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "gap"), [("uncounted", "does not count cached"), ("firsts", "Only 0 of 128 steps")]
)
def test_what_cannot_be_confirmed_is_a_gap(hiding, target, gap):
    case = hiding.case(target=target)
    assert case["verdict"] == "pass", case
    assert gap in " ".join(case["gaps"])


def test_a_wrong_token_beside_right_scores_is_red(served):
    case = served.case(target="token")
    assert case["verdict"] == "fail", case
    assert "at step 21 is not the one that the engine scored highest" in case["message"]


def test_a_wrong_token_without_scores_is_red(served):
    case = served.case(target="draft")
    assert (case["verdict"], case["cause"]) == ("fail", "mismatch"), case
    assert "at step 21 the device chose" in case["message"]


@pytest.mark.slow
def test_a_server_without_scores_is_judged_on_whole_replies(hiding):
    case = hiding.case(target="unscored")
    assert (case["verdict"], case["evidence"], case["gaps"]) == ("pass", "tokens", []), case
    assert "at step 21 the device chose" in hiding.case(target="unscoredlate")["message"]


@pytest.mark.slow
def test_the_script_of_explain_shows_a_fault_of_later_steps(served, proxies):
    done = execute([*COMMAND, "explain", served.folder, "tiny", "late", "fp16"], served.folder)
    assert "its first bad step is step 17" in done.stdout
    assert "It is wrong only inside a reply" in done.stdout
    (script,) = served.folder.glob("explanations/*.py")
    for name, status in (("late", 1), ("healthy", 0), ("firsts", 0)):
        ran = execute([sys.executable, script, proxies[name].url], served.folder)
        assert (ran.returncode, ran.stdout.split()[-1]) == (status, "WRONG" if status else "right")
