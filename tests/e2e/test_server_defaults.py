"""A server's default that leaves the first of the plain requests as it is."""

import pytest

from benchmarks.servers.proxy import Fault, Refuse, proxy
from tests.e2e.test_logged_requests import at
from tests.support.llama import llama_server, needs_llama_server
from tests.support.reciting import reciter_checkpoint, reciter_gguf


class PenaltyBreaksChinese(Fault):
    """A penalty leads to half a character, to which llama-server answers 500."""

    def request(self, call):
        is_plain = call.path.endswith("/chat/completions") and "repeat_penalty" not in call.body
        if is_plain and not str(call.body["messages"]).isascii():
            raise Refuse(500)


@pytest.mark.slow
@needs_llama_server
def test_a_default_that_turns_one_reply_into_an_error_is_stated(run):
    with llama_server(reciter_gguf()) as url, proxy(url, PenaltyBreaksChinese()) as served:
        model = f"models.reciter.source = '{reciter_checkpoint()}'\n"
        case = run('checks = ["chat"]\n' + model + at("server", served.url)).case()
    assert case["verdict"] == "pass" and "default for `repeat_penalty`" in " ".join(case["gaps"])
