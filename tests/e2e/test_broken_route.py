"""llama-server's own route, which alone returns token ids, is hidden or broken."""

import pytest

from benchmarks.servers.proxy import Fault, Refuse, proxy
from tests.support.llama import llama_server, needs_llama_server, tiny_checkpoint, tiny_gguf


class Answers(Fault):
    def __init__(self, status):
        self._status = status

    def request(self, call):
        if call.path == "/completion":
            raise Refuse(self._status)


@needs_llama_server
@pytest.mark.parametrize(("status", "verdict"), [(404, "skip"), (500, "fail")])
def test_only_a_hidden_route_is_a_skip(run, status, verdict):
    with llama_server(tiny_gguf()) as url, proxy(url, Answers(status)) as served:
        matrix = f"""checks = ["rollout"]
            models.tiny.source = '{tiny_checkpoint()}'
            [targets.llama]
            device = "cpu"
            stack = "openai"
            dtypes = ["fp16"]
            options.url = '{served.url}'"""
        case = run(matrix).case()
    assert case["verdict"] == verdict, case
