"""`quality` on the real torchao and the real llama-server, against figures computed apart."""

import contextlib

import pytest
import torch
import transformers
from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

from benchmarks.servers.perplexity import divergence_of, llama_perplexity
from benchmarks.servers.proxy import Fault, proxy
from conformance import shipped
from tests.support.checkpoints import model_table, small_checkpoint
from tests.support.llama import llama_server, needs_llama_server, tiny_checkpoint, tiny_gguf
from tests.support.running import planted_target, run_matrix
from tests.support.stack_questions import target

ONLY = 'checks = ["quality"]\n'


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return small_checkpoint(tmp_path_factory.mktemp("quality") / "mini", num_key_value_heads=2)


@pytest.fixture(scope="module")
def on_torchao(tmp_path_factory, files):
    strict = model_table(files, "max_kl = 0.01").replace("models.mini", "models.strict")
    matrix = ONLY + model_table(files, "max_kl = 1") + strict
    matrix += target("healthy", "torchao", ["int4"])
    matrix += planted_target("layer_skipped", dtype="int4", keys='stack = "torchao"')
    return run_matrix(tmp_path_factory.mktemp("run"), matrix, "-k", "not strict-layer")


@torch.no_grad()
def test_the_figures_are_those_of_a_plain_script(on_torchao, files):
    tokenizer = transformers.AutoTokenizer.from_pretrained(files.tokenizer)
    ids = torch.tensor(tokenizer(shipped.fixture("quality")["text"]).input_ids[:2064]).view(8, 258)
    if ids[0, 0] == tokenizer.bos_token_id:
        ids[:, 0] = tokenizer.bos_token_id
    model = transformers.AutoModelForCausalLM.from_pretrained(files.folder, dtype=torch.float32)
    parent = model(ids).logits[:, 129:-1].log_softmax(-1)
    quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
    found = model(ids).logits[:, 129:-1].log_softmax(-1)
    kl = (parent.exp() * (parent - found)).sum(-1)
    same = (parent.argmax(-1) == found.argmax(-1)).float().mean()

    case = on_torchao.case(model="mini", target="healthy")
    assert (case["verdict"], case["evidence"], case["gaps"]) == ("pass", "logits", []), case
    assert case["kl"] == pytest.approx(float(kl.mean()), rel=1e-3)
    assert case["quality"]["file_kl"] == pytest.approx(float(kl.mean()), rel=1e-3)
    assert case["quality"]["kl_p99"] == pytest.approx(float(kl.quantile(0.99)), rel=1e-3)
    assert case["top1_agreement"] == pytest.approx(float(same), abs=0.002)
    assert case["quality"]["positions"] == case["steps_judged"] == 1024
    assert f"QUALITY mini-healthy-int4: KL {case['kl']:#.2g}, same top" in on_torchao.output


def test_what_the_device_adds_is_red_and_is_not_laid_on_the_weights(on_torchao):
    healthy, case = (on_torchao.case(model="mini", target=t) for t in ("healthy", "layer_skipped"))
    assert (case["verdict"], case["cause"], case["blame"]) == ("fail", "mismatch", "stack")
    assert case["message"].startswith("The device adds a KL of")
    assert case["quality"]["file_kl"] == healthy["quality"]["file_kl"] < case["kl"]


def test_a_loss_over_max_kl_is_red(on_torchao):
    case = on_torchao.case(model="strict")
    assert (case["verdict"], case["cause"]) == ("fail", "quality-loss")
    assert case["tolerance_used"] == pytest.approx(case["kl"] / 0.01)
    assert "raise the model's `max_kl`" in case["advice"]


@pytest.mark.slow
def test_a_streamed_reference_gives_the_same_figures_from_small_entries(
    on_torchao, files, run, tmp_path
):
    env = {"CONFORMANCE_MEMORY": "200MB", "CONFORMANCE_CACHE": str(tmp_path / "cache")}
    matrix = 'checks = ["decode", "quality"]\n' + model_table(files)
    finished = run(matrix + target("ao", "torchao", ["int4"]), env=env)
    assert "streamed from disk" in finished.output
    whole = on_torchao.case(model="mini", target="healthy")
    assert finished.case(check="quality")["kl"] == pytest.approx(whole["kl"], rel=1e-4)
    assert max(each.stat().st_size for each in tmp_path.rglob("*.entry")) < 1_000_000


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        'architecture = "t5"',
        'architecture = "whisper"\nauto_class = "AutoModelForSpeechSeq2Seq"',
        'architecture = "llava"',
    ],
)
def test_another_kind_of_model_is_measured_on_text_and_says_so(run, keys):
    case = run(f"{ONLY}[models.m]\n{keys}\n" + target("ao", "torchao", ["int8"])).case()
    assert (case["verdict"], case["kl"] > 0) == ("pass", True), case
    assert "not a plain text decoder" in case["gaps"][0]


class NoCounts(Fault):
    """With no sign of a prefix cache, only 128 positions are asked for."""

    def reply(self, call, reply):
        reply.pop("timings", None)
        return reply


class NoScores(NoCounts):
    def request(self, call):
        for key in ("logprobs", "n_probs"):
            call.body.pop(key, None)


class NoFile(NoCounts):
    def reply(self, call, reply):
        reply.pop("model_path", None)
        return super().reply(call, reply)


def on_llama_server(folder, right, wrong, wanted):
    """Each fault makes a target: `right` on a healthy server, `wrong` on one with a wrong RoPE."""
    file, source = tiny_gguf("Q4_0"), f"source = '{tiny_checkpoint()}'"
    matrix = f"{ONLY}[models.tiny]\n{source}\n[models.capped]\n{source}\nmax_kl = 5\n"
    calls = {}
    with contextlib.ExitStack() as running:
        for faults, flags in ((right, []), (wrong, ["--rope-freq-base", "1000"])):
            url = running.enter_context(llama_server(file, *flags))
            for name, fault in faults.items():
                behind = running.enter_context(proxy(url, fault))
                matrix += target(name, "openai", ["int4"], keys=f'options.url = "{behind.url}"')
                calls[name] = behind.calls
        return run_matrix(folder, matrix, "-k", wanted), calls


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    return on_llama_server(folder, {"healthy": Fault()}, {"rope": NoCounts()}, "tiny")


@pytest.fixture(scope="module")
def showing_less(tmp_path_factory):
    right, wrong = {"tokens": NoScores(), "hidden": NoFile()}, {"rope": NoScores()}
    wanted = "tokens or tiny-rope or capped-hidden"
    return on_llama_server(tmp_path_factory.mktemp("less"), right, wrong, wanted)[0]


@needs_llama_server
def test_a_servers_kl_is_that_of_llama_perplexity(served):
    finished, calls = served
    case = finished.case(target="healthy")
    assert (case["verdict"], case["evidence"], case["gaps"]) == ("pass", "logits", []), case
    ours, theirs = divergence_of(case), llama_perplexity(tiny_gguf(), tiny_gguf("Q4_0"))
    assert ours.kl == pytest.approx(theirs.kl, rel=0.03)
    assert ours.top1_agreement == pytest.approx(theirs.top1_agreement, abs=0.03)
    assert 1024 <= len(calls["healthy"]) < 1100


@needs_llama_server
def test_a_wrong_rope_base_is_red(served):
    case = served[0].case(target="rope")
    assert (case["verdict"], case["cause"]) == ("fail", "mismatch"), case
    assert case["message"].startswith("The device adds a KL of")


@pytest.mark.slow
@needs_llama_server
def test_tokens_alone_give_no_kl_and_cannot_be_held_to_max_kl(showing_less):
    case = showing_less.case(model="tiny", target="tokens")
    assert (case["verdict"], case["evidence"], case["kl"]) == ("pass", "tokens", None), case
    assert "No KL was measured" in case["message"]
    assert case["quality"]["file_kl"] > 0 < case["top1_agreement"] < 1
    assert case["quality"]["positions"] == 128
    assert "reports no use of a prefix cache" in case["gaps"][0]
    capped = showing_less.case(model="capped", target="tokens")
    assert (capped["verdict"], capped["cause"]) == ("error", "no-evidence")
    assert "the device chose" in showing_less.case(target="rope")["message"]


@pytest.mark.slow
@needs_llama_server
def test_without_the_file_the_kl_is_a_lower_bound(served, showing_less):
    whole, case = served[0].case(target="healthy"), showing_less.case(target="hidden")
    assert (case["verdict"], case["evidence"]) == ("pass", "coarse"), case
    assert case["quality"]["is_lower_bound"] and case["quality"]["file_kl"] is None
    assert 0.3 * whole["kl"] < case["kl"] < whole["quality"]["kl_interval"][1]
    assert "Only a lower bound of the KL was held to `max_kl`." in case["gaps"]
