"""Breaches of the chat contract caught, false alarms and requests, on real servers.

    python -m benchmarks.servers.breaches OUT [breaches] [healthy] [vllm]

LLAMA_SERVER names llama.cpp's server. `vllm` runs only if it is named, and needs a Python that has
vLLM. Every server gets all six checks. A second call with the same OUT runs only the missing ones.
llama-server's own two breaches of `stops` are mended, so that neither counts as a catch.
"""

import contextlib
import json
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.common import table
from benchmarks.servers import broken_promises as broken
from benchmarks.servers.faults import SOURCE
from benchmarks.servers.gguf_files import edit, quantise, write_gguf
from benchmarks.servers.proxy import Fault, proxy
from benchmarks.servers.reciter import TEMPLATE, VLLM_FLAGS, write_reciter
from benchmarks.servers.trials import Trial
from conformance.worker.checkpoints.hub import fetch
from conformance.worker.protocol.checkpoints import ModelFiles
from tests.stacks.test_vllm import vllm_server
from tests.support.llama import mended_llama_server
from tests.support.running import run_matrix

CHECKS = ("chat", "tokenizer", "stops", "stream", "schema", "tools")
DEFAULT_PENALTY = "a default repeat penalty of 2"
# The contract allows a default setting, so it is caught if the check states it in a gap.
STATED_AS = {DEFAULT_PENALTY: "repeat_penalty"}


def _flags(name, check, *flags):
    return Trial(name, "F16", (check,), flags)


def _file(name, check, key, value):
    return Trial(name, "F16", (check,), edit={"metadata": {f"tokenizer.{key}": value}})


def _template(name, check, old, new):
    assert old in TEMPLATE, old
    return _file(name, check, "chat_template", TEMPLATE.replace(old, new))


def _proxy(name, check, fault):
    return Trial(name, "F16", (check,), fault=fault)


def _adding(token):
    return "--override-kv", f"tokenizer.ggml.add_{token}_token=bool:true"


# The only check of each is the one that should catch it.
BREACHES = [
    _template("another template of the same length", "chat", r"<|im_end|>\n", r"\n<|im_end|>"),
    _template("messages trimmed", "chat", "message.content or ''", "(message.content or '')|trim"),
    _template("no system message", "chat", "if tools or has_system", "if tools"),
    _flags("thinking off by default", "chat", "--reasoning", "off"),
    _flags(DEFAULT_PENALTY, "chat", "--repeat-penalty", "2.0"),
    _flags("a BOS added", "tokenizer", *_adding("bos")),
    _file("Qwen2's splitting of text", "tokenizer", "ggml.pre", "qwen2"),
    _proxy("text normalised to NFC", "tokenizer", broken.in_requests(broken.normalise_text)),
    _proxy("a reply runs on past its turn", "stops", broken.RunsOn),
    _flags("end tokens forbidden", "stops", "--ignore-eos"),
    _flags("end tokens printed", "stops", "--special"),
    _flags("a stop string that nobody asked for", "stops", "--reverse-prompt", "."),
    _proxy("only the first stop string", "stops", broken.in_requests(broken.keep_first_stop)),
    _proxy("no stops in streams", "stops", broken.in_requests(broken.ignore_stop_in_streams)),
    _proxy("a budget one too large", "stops", broken.in_requests(broken.one_token_more)),
    _proxy("`stop` at the budget", "stops", broken.finishing_with("stop", in_place_of="length")),
    _proxy("tokens decoded alone", "stream", broken.in_streams(broken.decode_tokens_alone)),
    _proxy("events lose a leading space", "stream", broken.in_streams(broken.strip_leading_space)),
    _proxy("the last text never flushed", "stream", broken.LosesLastText),
    _proxy("`usage` counts events", "stream", broken.CountsEvents),
    _proxy("schemas ignored", "schema", broken.in_requests(broken.ignore_schemas)),
    _proxy("`required` ignored", "schema", broken.ignoring_in_schemas("required")),
    _proxy("bounds of numbers ignored", "schema", broken.ignoring_in_schemas("minimum", "maximum")),
    _proxy("a grammar reaches a free request", "schema", broken.SharesAGrammar),
    _proxy(
        "streamed arguments lack a brace", "tools", broken.in_streams(broken.lose_closing_brace)
    ),
    _proxy("a second call lost", "tools", broken.in_replies(broken.keep_first_call)),
    _proxy("numbers become strings", "tools", broken.in_replies(broken.numbers_as_strings)),
    _proxy("`stop` after a call", "tools", broken.finishing_with("stop", in_place_of="tool_calls")),
    _flags("calls left in the content", "tools", "--skip-chat-parsing"),
    _template("tools indented", "tools", "tool | tojson", "tool | tojson(indent=1)"),
]


@dataclass
class Seen:
    """What the six checks said of one server."""

    failed: dict[str, str]  # each failed check's message
    unjudged: dict[str, str]  # the same of errors
    gaps: dict[str, list[str]]
    requests: int  # with those that find out what the server can do

    def caught_by(self, name):
        word = STATED_AS.get(name)
        stated = [check for check, gaps in self.gaps.items() if word and word in " ".join(gaps)]
        return [check for check in CHECKS if check in (*self.failed, *stated)]


def run_servers(out, checkpoint, servers, dtype="fp16", artifact=None):
    """One run, with a target for each of `servers`, which maps a name to a URL and a fault."""
    matrix = f"checks = {json.dumps(CHECKS)}\n[models.model]\nsource = '{checkpoint}'\n"
    matrix += f"artifact = '{artifact}'\n" if artifact else ""
    with contextlib.ExitStack() as stack:
        proxies = [stack.enter_context(proxy(url, fault)) for url, fault in servers.values()]
        for at, served in enumerate(proxies):
            matrix += f"""[targets.server{at}]
                device = "cpu"
                stack = "openai"
                dtypes = ["{dtype}"]
                options.url = "{served.url}"\n"""
        run = run_matrix(out, matrix)
    for at, (name, served) in enumerate(zip(servers, proxies, strict=True)):
        cases = run.select(target=f"server{at}")
        assert len(cases) == len(CHECKS), run.output
        failed, unjudged = (
            {case["check"]: case["message"] for case in cases if case["verdict"] == verdict}
            for verdict in ("fail", "error")
        )
        gaps = {case["check"]: case["gaps"] for case in cases if case["gaps"]}
        yield name, Seen(failed, unjudged, gaps, len(served.calls))


def on_reciter(out, trials):
    """All faults of the proxy share one server."""
    folder = _reciter(out)
    file = write_gguf(folder, out / "reciter.gguf")
    with contextlib.ExitStack() as stack:
        healthy, servers = stack.enter_context(mended_llama_server(file)), {}
        for at, trial in enumerate(trials):
            url = healthy
            if trial.flags or trial.edit:
                own = edit(file, out / f"edited-{at}.gguf", **trial.edit)
                url = stack.enter_context(mended_llama_server(own, *trial.flags))
            servers[trial.name] = url, trial.fault()
        return dict(run_servers(out, folder, servers))


def on_smollm2(out, name):
    folder = Path(fetch(SOURCE, None, weights=True))
    file = quantise(write_gguf(folder, out / "F16.gguf"), out / "Q4_0.gguf", "Q4_0")
    with mended_llama_server(file, "-c", "8192") as url:
        return dict(run_servers(out, folder, {name: (url, Fault())}, "int4", file))


def on_vllm(out, name):
    folder = str(_reciter(out))
    flags = [*VLLM_FLAGS, "--max-model-len", "2048"]
    with vllm_server(ModelFiles(folder, folder), out / "vllm.log", *flags) as url:
        return dict(run_servers(out, folder, {name: (url, Fault())}, "bf16"))


def on_healthy_reciter(out, name):
    return on_reciter(out, [Trial(name, "F16", CHECKS)])


HEALTHY = {
    "llama-server, the reciter": ("healthy", on_healthy_reciter),
    "llama-server, SmolLM2 in Q4_0": ("healthy", on_smollm2),
    "vLLM, the reciter": ("vllm", on_vllm),
}


def _reciter(out):
    folder = out / "reciter"
    return folder if (folder / "tokenizer.json").exists() else write_reciter(folder)


def print_breaches(seen):
    rows, caught, rightly = [["breach", "its check", "caught by it", "also red"]], 0, 0
    for trial in BREACHES:
        (due,), by = trial.checks, seen[trial.name].caught_by(trial.name)
        others = ", ".join(check for check in by if check != due)
        rows.append([trial.name, due, "yes" if due in by else "**no**", others or "–"])
        caught, rightly = caught + bool(by), rightly + (due in by)
    print(table(rows))
    print(f"Caught: {caught} of {len(BREACHES)}. Under the right check: {rightly}.\n")


def main(out, *parts):
    out, parts = Path(out).absolute(), parts or ("breaches", "healthy")
    out.mkdir(parents=True, exist_ok=True)
    log = out / "breaches.json"
    earlier = json.loads(log.read_bytes()) if log.exists() else {}
    seen = {name: Seen(**each) for name, each in earlier.items()}

    def keep(found):
        seen.update(found)
        plain = {name: asdict(each) for name, each in seen.items()}
        log.write_text(json.dumps(plain, indent=1), encoding="utf-8")

    if "breaches" in parts:
        if missing := [trial for trial in BREACHES if trial.name not in seen]:
            keep(on_reciter(out, missing))
        print_breaches(seen)
    rows = [["healthy server", "false alarms", "requests"]]
    for name, (part, run) in HEALTHY.items():
        if part in parts and name not in seen:
            keep(run(out, name))
        if each := seen.get(name):
            alarms = ", ".join([*each.failed, *each.unjudged])
            rows.append([name, alarms or "none", str(each.requests)])
    print(table(rows))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
