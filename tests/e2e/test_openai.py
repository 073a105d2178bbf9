"""The openai stack takes the strongest evidence that a server gives, and names its failures."""

import json
import shutil
import socket
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from conformance import shipped
from conformance.oracle.forced import judge_forced
from conformance.oracle.tolerance import expected_from
from conformance.oracle.trace import worst
from conformance.references import baselines
from conformance.worker.checks.chat import true_chat
from conformance.worker.protocol import channel
from conformance.worker.protocol.decoding import ForcedPath
from conformance.worker.protocol.engines import ServerActivity
from conformance.worker.protocol.frames import Inapplicable, Refusal
from conformance.worker.protocol.replies import Wanted
from conformance.worker.protocol.stacks import StackSpec
from conformance.worker.reference import truth
from conformance.worker.serving import loading
from conformance.worker.vendors.engines.http import ServerError
from tests.support.checkpoints import model_table, small_checkpoint
from tests.support.completions_server import KEY, NO_THOUGHTS, SPOILT, has_twin, serving
from tests.support.running import COMMAND, execute, run_matrix


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return small_checkpoint(tmp_path_factory.mktemp("served") / "mini")


@pytest.fixture(scope="module")
def url(files):
    with serving(Path(files.folder)) as url_of:
        yield url_of


@pytest.fixture(scope="module")
def reference(files):
    return loading.load_for_reference(files, "fp32")


@pytest.fixture(scope="module")
def paths(reference):
    prompts = {"english": shipped.fixture("prompts")["decode"]["english"], "short": "Good day to"}
    found = truth.true_continuations(reference, prompts, 16).paths
    return [expected_from(path) for path in found]


@pytest.fixture
def connect(files, url):
    def engine(habits, api_key=None):
        options = {"url": url(habits), "model": None, "api_key": api_key}
        return loading.load(files, "fp32", StackSpec("openai", "cpu", options))

    return engine


@pytest.mark.parametrize("is_skewed", [False, True])
@pytest.mark.parametrize(
    ("habits", "evidence"),
    [("ids", "logits"), ("spells", "logits"), ("no-logprobs", "tokens"), ("text-only", "text")],
)
def test_each_kind_of_evidence_tells_right_from_wrong(connect, paths, habits, evidence, is_skewed):
    replies = connect(habits + "+skewed" * is_skewed).force([path.request() for path in paths])
    assert {reply.evidence for reply in replies} == {evidence}
    finding = worst(list(map(judge_forced, paths, replies)))
    assert bool(finding.problem) == is_skewed, finding


@pytest.mark.parametrize("habits", ["ids", "spells", "no-logprobs"])
def test_a_server_that_returns_no_ids_is_judged_inside_its_replies(connect, paths, habits):
    requests = [path.request() for path in paths]
    assert all(reply.first_tokens < 8 for reply in connect(habits).force(requests))
    assert problem_of(paths, connect(f"{habits}+strays-later").force(requests))
    with pytest.raises(Inapplicable, match="does not return the ids"):
        connect(habits).free_replies([Wanted(paths[0].prompt, 4)])


def test_another_chat_template_is_seen(connect, reference):
    chat = true_chat(reference, [], ["Hello there"], 8)
    path = expected_from(chat.paths[0])
    for habits, is_right in (("ids", True), ("own-template", False)):
        said = connect(habits).force_chat(
            [path.request()], [], chat.queries, chat.replies, chat.steps
        )
        problem = judge_forced(path, said.turns[0]).problem
        assert problem is None if is_right else "chat template differs" in problem


def problem_of(paths, replies):
    return worst(list(map(judge_forced, paths, replies))).problem


def followed(engine, paths):
    return problem_of(paths, [engine.follow(path.request()) for path in paths])


def chat_problem(engine, chat):
    paths = [expected_from(path) for path in chat.paths]
    said = engine.force_chat(
        [p.request() for p in paths], [], chat.queries, chat.replies, chat.steps
    )
    return problem_of(paths, said.turns)


@pytest.fixture(scope="module")
def chat(reference):
    return true_chat(reference, [], ["Hello there"], 16)


@pytest.mark.parametrize("habits", ["penalises", "penalises+llama", "penalises+strict"])
def test_a_servers_default_penalty_is_turned_off(connect, paths, chat, habits):
    engine = connect(habits)
    assert followed(engine, paths) is None
    assert chat_problem(engine, chat) is None
    assert "log-probabilities of" in engine.report().summary


@pytest.mark.parametrize("habits", ["reasoning_content", "reasoning", "ollama+thinking"])
def test_thoughts_in_a_field_of_their_own_are_no_fault(connect, chat, habits):
    assert chat_problem(connect(habits), chat) is None
    assert "template differs" in chat_problem(connect(f"{habits}+own-template"), chat)


def test_a_model_that_thinks_wrongly_is_red(connect, chat):
    assert "the reference chose" in chat_problem(connect("reasoning+skewed"), chat)


def turn_of(engine, chat, path=None):
    path = path or expected_from(chat.paths[0]).request()
    (turn,) = engine.force_chat([path], [], chat.queries, chat.replies, chat.steps).turns
    return turn


@pytest.mark.parametrize(
    "fault", ["garbled-content", "garbled-thoughts", "adds-content", "loses-content"]
)
def test_a_wrong_reply_beside_thoughts_is_red(connect, chat, fault):
    assert chat_problem(connect(f"reasoning_content+{fault}"), chat)


def test_a_reply_that_a_parser_has_split_is_judged_on_its_text(connect, chat):
    engine = connect("reasoning_content+splits")
    assert chat_problem(engine, chat) is None
    assert turn_of(engine, chat).evidence == "text"


def test_a_parsed_reply_that_leaves_the_path_is_read_like_a_plain_one(connect, chat):
    parsed, plain = (turn_of(connect(f"wavers+{h}"), chat) for h in ("reasoning+splits", "ids"))
    assert (parsed.tokens, parsed.unseen) == (plain.tokens, plain.unseen)
    assert parsed.tokens != chat.paths[0].tokens[: len(parsed.tokens)]


@pytest.mark.parametrize(
    ("habits", "gap"),
    [
        ("no-chat", "no chat route"),
        ("reasoning", "reasoning parser"),
    ],
)
def test_a_turn_says_what_it_leaves_unjudged(connect, chat, habits, gap):
    assert gap in " ".join(turn_of(connect(habits), chat).gaps)


def test_empty_thoughts_that_the_server_drops_are_no_fault(connect, chat):
    engine = connect("empty-thoughts+no-logprobs")
    tokens = engine.tokenizer.encode(NO_THOUGHTS, add_special_tokens=False)
    path = ForcedPath(chat.paths[0].prompt, tokens, np.c_[tokens])
    (turn,) = engine.force_chat([path], [], chat.queries, chat.replies, chat.steps).turns
    assert turn.tokens == tokens
    assert turn_of(connect("empty-thoughts+garbled-content"), chat, path).tokens != tokens


def test_ollama_is_asked_through_its_own_routes(connect, paths, chat):
    assert followed(connect("ollama"), paths) is None
    assert chat_problem(connect("ollama"), chat) is None
    assert "the reference chose" in followed(connect("ollama+skewed"), paths)


@pytest.mark.parametrize("habits", ["wraps", "wraps+no-usage", "ollama+gateway"])
def test_a_server_that_wraps_every_prompt_says_so(connect, paths, habits):
    with pytest.raises(Inapplicable, match="in its chat template"):
        connect(habits).force([paths[0].request()])


def test_a_server_that_wraps_every_prompt_is_still_judged_in_chat(connect, chat):
    assert chat_problem(connect("wraps"), chat) is None
    assert chat_problem(connect("wraps+mute"), chat)


def test_a_prompt_that_the_server_cuts_is_named_and_not_the_scores(connect, paths):
    replies = connect("short-context").force([paths[0].request()])
    assert "its context is too short" in problem_of(paths[:1], replies)


@pytest.mark.parametrize("habits", ["sglang", "sglang+sorts"])
def test_a_twin_beyond_the_watched_tokens_spoils_no_score(connect, paths, habits):
    for is_skewed in (False, True):
        engine = connect(habits + "+skewed" * is_skewed)
        if "sorts" in habits:  # the order then tells nothing, and only the vocabulary does
            spellings = engine.decode_ids([[token] for token in range(len(engine.tokenizer))])
            engine.shared_spellings = set(filter(has_twin, spellings))
        replies = engine.force([path.request() for path in paths])
        assert bool(problem_of(paths, replies)) == is_skewed


def test_twins_are_found_in_the_whole_vocabulary(connect):
    engine = connect("ids")
    engine.tokenizer.add_tokens([" a"])
    assert engine.shared_spellings == {" a", "\ufffd"}


def test_a_template_that_reads_the_clock_is_not_compared(files, url, tmp_path):
    dated = replace(files, tokenizer=str(shutil.copytree(files.tokenizer, tmp_path / "tokenizer")))
    reference = loading.load_for_reference(dated, "fp32")
    reference.tokenizer.chat_template = (
        "{{ strftime_now('%Y') }}" + reference.tokenizer.chat_template
    )
    reference.tokenizer.save_pretrained(dated.tokenizer)
    options = {"url": url("own-template"), "model": None, "api_key": None}
    engine = loading.load(dated, "fp32", StackSpec("openai", "cpu", options))
    chat = true_chat(reference, [], ["Hello there"], 8)
    assert chat_problem(engine, chat) is None
    assert "today's date" in turn_of(engine, chat).gaps[0]
    options["url"] = url("broken-chat")
    with pytest.raises(ServerError, match="no chat here"):
        turn_of(loading.load(dated, "fp32", StackSpec("openai", "cpu", options)), chat)


def test_a_server_that_departs_is_put_back_on_the_path(connect, paths):
    for path in paths:
        reply = connect("wavers").follow(path.request())
        seen = [at for at in range(len(reply.tokens)) if at not in reply.unseen]
        assert len(seen) >= 8
        for at in seen:
            assert reply.tokens[at] == path.watched[at][int((len(path.prompt) + at) % 4 == 0)]


def test_a_chat_turn_is_resumed_too(connect, chat):
    request = expected_from(chat.paths[0]).request()
    (turn,) = (
        connect("wavers").force_chat([request], [], chat.queries, chat.replies, chat.steps).turns
    )
    assert len(turn.tokens) - len(turn.unseen) >= 8


@pytest.mark.parametrize("habits", ["mute+text-only", "mute+no-logprobs"])
def test_a_server_that_says_nothing_is_red(connect, paths, habits):
    assert problem_of(paths, connect(habits).force([path.request() for path in paths]))


def test_a_passing_fault_does_not_lower_the_evidence(connect):
    with pytest.raises(ServerError, match="a worker restarted"):
        connect("hiccup")
    assert "takes no token ids" in connect("chokes-on-ids").report().summary


@pytest.mark.parametrize("habits", ["clamps", "nulls"])
def test_scores_from_after_the_sampler_are_not_taken_for_the_models(connect, paths, habits):
    replies = connect(habits).force([paths[1].request()])
    assert (replies[0].evidence, problem_of(paths[1:], replies)) == ("tokens", None)


@pytest.mark.parametrize("when", ["", "+later"])
@pytest.mark.parametrize("habit", SPOILT)
def test_scores_that_no_model_can_give_are_red(connect, paths, habit, when):
    engine, path = connect(habit + when), paths[0]
    is_finite = habit in ("all-equal", "all-zero", "positive", "unnormalised")
    request = path.request(2)
    for (reply,) in (
        engine.force([request]),
        engine.force_on_busy_server([request], ServerActivity.ALONE),
    ):
        finding = judge_forced(path, reply, steps=2)
        assert ("at step 1" if when else "during `load`") in finding.problem
        assert finding.cause == ("mismatch" if is_finite else "non-finite")


def test_a_crowd_that_is_not_judged_is_a_gap(connect, paths):
    requests = [path.request(8) for path in paths]
    (reply,) = connect("text-only").force_on_busy_server(requests, ServerActivity.CROWD)
    assert "only one of the requests" in reply.gaps[0]


@pytest.mark.parametrize(
    ("asked", "cache"),
    [
        ({}, None),
        ({"kv_cache_scheme": None}, None),
        ({"kv_cache_scheme": {"type": "float", "num_bits": 8, "strategy": "tensor"}}, "fp8"),
        ({"kv_cache_scheme": {"type": "int", "num_bits": 8}}, "int8"),
        ({"quantization": {"kv_cache_quant_algo": "FP8"}}, "fp8"),
    ],
)
def test_a_checkpoints_cache_scheme_is_in_the_control(files, url, tmp_path, asked, cache):
    config = json.loads(Path(files.folder, "config.json").read_text())
    weights = {"type": "int", "num_bits": 8, "symmetric": True, "strategy": "channel"}
    settings = {
        "quant_method": "compressed-tensors",
        "config_groups": {"all": {"weights": weights}},
    }
    config["quantization_config"] = settings | asked
    folder = shutil.copytree(files.folder, tmp_path / "quantised")
    (folder / "config.json").write_text(json.dumps(config))
    stack = StackSpec("openai", "cpu", {"url": url("ids"), "model": None, "api_key": None})
    scheme = loading.load(replace(files, folder=str(folder)), "native", stack).scheme()
    assert baselines.from_float_copy(scheme).kv_cache == cache


def test_a_cache_that_no_control_simulates_is_refused(connect):
    config = {"quantization_config": {"kv_cache_scheme": {"type": "float", "num_bits": 4}}}
    with pytest.raises(Refusal, match="quantised to fp4"):
        connect("ids").native_cache(config)


def test_a_reply_that_is_broken_off_is_not_judged(connect):
    with pytest.raises(Refusal, match="broken off"):
        connect("aborts")


def test_a_busy_server_is_tried_again_but_not_for_ever(connect):
    assert "log-probabilities of 20" in connect("busy-once").report().summary
    with pytest.raises(Refusal, match="HTTP 429") as refused:
        connect("busy")
    assert refused.value.cause == "rate-limited"


def test_scores_that_go_missing_are_no_pass(connect, paths):
    with pytest.raises(Refusal, match="step 1 has no log-probabilities") as refused:
        connect("loses-logprobs").force([paths[0].request()])
    assert refused.value.cause == "bad-reply"


def test_the_key_is_sent(connect):
    assert connect("locked", KEY).is_engine
    with pytest.raises(Refusal, match="api_key"):
        connect("locked", "another")


def test_a_slow_server_is_named_before_the_worker_is_taken_for_hung(connect, monkeypatch):
    monkeypatch.setattr(channel, "timeout", 0.3)
    with pytest.raises(TimeoutError, match="the server gave no answer"):
        connect("slow")


@pytest.fixture(scope="module")
def served(tmp_path_factory, files, url):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        urls = {name: url(name) for name in ("ids", "skewed", "broken")}
        urls["off"] = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        matrix = 'dtypes = ["fp32"]\n' + model_table(files)
        for name, address in urls.items():
            matrix += f'[targets.{name}]\ndevice = "cuda"\nstack = "openai"\n'
            matrix += f'options = {{ url = "{address}", api_key = "{KEY}" }}\n'
        left_out = "long or repeat or shapes or concurrent or stops or stream or schema"
        wanted = f"(-ids- and not ({left_out})) or decode"
        return run_matrix(tmp_path_factory.mktemp("openai"), matrix, "-k", wanted)


def test_a_healthy_server_passes_what_applies_and_skips_the_rest(served):
    cases = {case["check"]: case for case in served.select(target="ids")}
    passed = {check: case["evidence"] for check, case in cases.items() if case["verdict"] == "pass"}
    with_replies = {"decode": "logits", "generate": "text", "chat": "text"}
    assert passed == {"load": None, "tokenizer": None, **with_replies}
    assert cases.pop("software")["cause"] == "one-opinion"
    for check in cases.keys() - passed.keys():
        assert cases[check]["verdict"] == "skip"
        assert cases[check]["message"].startswith("Does not apply: ")


def test_a_pass_says_what_a_server_cannot_show(served):
    for check, gap in (("load", "its device"), ("chat", "template")):
        assert gap in " ".join(served.case(target="ids", check=check)["gaps"])


def test_failures_have_their_causes_and_the_key_stays_out(served):
    def outcome(target):
        case = served.case(target=target, check="decode")
        return case["verdict"], case["cause"]

    assert outcome("skewed") == ("fail", "mismatch")
    assert outcome("broken") == ("fail", "server-error")
    assert outcome("off") == ("error", "unreachable")
    for file in served.folder.rglob("*.*"):
        assert KEY.encode() not in file.read_bytes()


@pytest.mark.slow
def test_explain_narrows_from_outside_and_its_script_tells_the_servers_apart(served, url):
    done = execute([*COMMAND, "explain", served.folder, "mini", "skewed", "fp32"], served.folder)
    assert "shows no layers" in done.stdout
    assert "has 2 tokens, and its first bad step is step 1" in done.stdout
    (script,) = served.folder.glob("explanations/*.py")
    assert KEY not in script.read_text()
    for habits, status in (("skewed", 1), ("ids", 0)):
        assert execute([sys.executable, script, url(habits)], served.folder).returncode == status
