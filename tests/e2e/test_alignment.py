"""What an engine makes of a server's text: which tokens it shows, and which it does not."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from conformance.worker.protocol.decoding import ForcedPath
from conformance.worker.protocol.stacks import StackSpec
from conformance.worker.serving.loading import load
from conformance.worker.vendors.engines.http import Client, RequestRejected
from tests.support.checkpoints import small_checkpoint

PAD, BOS, EOS, UNKNOWN = range(4)
SENTENCE = "The cat sat on the mat, and the dog lay down."


class Scripted:
    """A server that gives the texts that a test lays out, and then the last of them for ever."""

    def __init__(self, files, takes_ids):
        self.texts, self.prompts, self.reason, self.takes_ids = [" a"], [], "length", takes_ids
        options = {"url": "unused", "model": "mini", "api_key": None}
        with mock.patch.object(Client, "ask", self.ask):
            self.engine = load(files, "fp32", StackSpec("openai", "cpu", options))

    def ask(self, route, body):
        if route != "/completions" or not (self.takes_ids or isinstance(body["prompt"], str)):
            raise RequestRejected(404, route)
        self.prompts.append(body["prompt"])
        text = self.texts.pop(0) if len(self.texts) > 1 else self.texts[0]
        return {"choices": [{"text": text, "finish_reason": self.reason}]}

    def ids(self, text):
        return self.engine.tokenizer.encode(text, add_special_tokens=False)

    def path(self, tokens, runner_up=PAD):
        """Tokens that show nothing are ranked at every step, to tempt the engine."""
        others = [runner_up, UNKNOWN, EOS, self.ids("é")[0], *self.ids("\n")]
        watched = [
            [token, *(BOS if each == token else each for each in others)] for token in tokens
        ]
        prompt = self.engine.tokenizer("Say:")["input_ids"]
        return ForcedPath(prompt, tokens, np.array(watched))

    def follow(self, path, *texts, reason="length"):
        self.texts, self.prompts, self.reason = list(texts), [], reason
        with mock.patch.object(Client, "ask", self.ask):
            return self.engine.follow(path)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return small_checkpoint(tmp_path_factory.mktemp("scripted") / "mini")


@pytest.fixture(scope="module")
def server(files):
    return Scripted(files, takes_ids=True)


def would_pass(path, reply):
    """Even if a special token, which has no text, ties with the reference's at every step."""
    seen = [at for at in range(len(reply.tokens)) if at not in reply.unseen]
    is_right = all(reply.tokens[at] in (path.tokens[at], PAD, UNKNOWN) for at in seen)
    return is_right and 4 * len(seen) >= len(path.tokens) and not reply.complaint


WORDS = st.lists(st.sampled_from(["the", " cat", " é", "中", "\n", " ", ", ", "42"]), min_size=4)
GARBAGE = st.text("!#~\ufffd文ß \n", max_size=30)


@given(WORDS, st.floats(0, 1), GARBAGE, st.sampled_from(["length", "stop", None]))
def test_garbage_empty_and_truncated_texts_never_pass(server, words, share, garbage, reason):
    text = "".join(words)
    said = text[: int(share * len(text))] + garbage
    assume("".join(said.replace("\ufffd", "").split()) != "".join(text.split()))
    path = server.path(server.ids(text))
    assert not would_pass(path, server.follow(path, said, garbage, reason=reason))


@given(WORDS, st.sampled_from([str, str.lstrip, str.strip]))
def test_the_right_text_gives_the_right_tokens(server, words, strip):
    path = server.path(server.ids("".join(words)))
    reply = server.follow(path, strip("".join(words)), "")
    assert reply.tokens == path.tokens
    assert not reply.complaint


@pytest.mark.parametrize("wrong", ["###", "文文文"])
def test_wrong_text_is_not_put_down_to_a_token_that_shows_nothing(server, wrong):
    path = server.path(server.ids(SENTENCE))
    reply = server.follow(path, SENTENCE[:-1] + wrong)
    assert reply.tokens == [*path.tokens[:-1], -1]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("", "is empty"), (SENTENCE[:23], "is cut short"), (SENTENCE + "\n\nAnd", "runs past")],
)
def test_a_reply_must_fill_its_budget_and_no_more(server, text, complaint):
    assert complaint in server.follow(server.path(server.ids(SENTENCE)), text).complaint


def test_steps_that_add_no_text_are_unseen(server):
    tokens = [*server.ids("\n1中"), UNKNOWN, *server.ids("2\n"), server.ids("中")[0]]
    reply = server.follow(server.path(tokens), "1中2")
    assert (reply.tokens, reply.unseen) == (tokens, [0, 5, 7, 8])
    assert server.follow(server.path(tokens), "\n1中2\n").unseen == [5, 8]


def test_a_departure_into_a_character_of_several_tokens_is_named(server):
    path = server.path(server.ids("123456"))
    assert server.follow(path, "1234é").tokens[-1] == server.ids("é")[0]


def test_the_same_text_in_other_tokens_is_a_departure_and_no_complaint(server):
    (a,), (b,), (ab,) = map(server.ids, ("a", "b", "ab"))
    before, after = server.ids("12345678"), server.ids("901234")
    split = server.follow(server.path([*before, ab, *after], a), "12345678ab90123")
    assert (split.tokens, split.complaint) == ([*before, a], None)
    merged = server.follow(server.path([*before, a, b, *after], ab), "12345678ab9012345")
    assert (merged.tokens, merged.complaint) == ([*before, ab], None)


def test_a_reply_ends_at_the_references_eos(server):
    path = server.path([*server.ids("12"), EOS, *server.ids("3456789")])
    reply = server.follow(path, "12", reason="stop")
    assert (reply.tokens, reply.ended) == (path.tokens[:3], True)
    assert not server.follow(path, "123456789").ended


@pytest.mark.parametrize("takes_ids", [True, False])
def test_after_a_departure_the_server_is_asked_from_the_references_tokens(files, takes_ids):
    server = Scripted(files, takes_ids)
    (other,) = server.ids("#")
    path = server.path(server.ids("1234567890"), other)
    reply = server.follow(path, "1#~~~~~~~~", "3#~~~~~~", "567890")
    assert reply.tokens == server.ids("1#3#567890")
    assert reply.text.startswith("1#~~~~~~~~\n[asked again from step 3] 3#")
    texts = ["Say:", "Say:12", "Say:1234"]
    assert server.prompts == (server.engine.tokenizer(texts)["input_ids"] if takes_ids else texts)


def test_an_eos_of_its_own_ends_the_reply_only_where_it_cannot_be_resumed(files, server):
    tokens = [*server.ids("a"), *server.ids("b"), *server.ids("345678")]
    path = server.path(tokens)
    reply = server.follow(path, "a", "345678", reason="stop")
    assert (reply.tokens, reply.ended) == ([tokens[0], EOS, *tokens[2:]], False)
    # As text, "a" and "b" would become the one token "ab".
    reply = Scripted(files, takes_ids=False).follow(path, "a", reason="stop")
    assert (reply.tokens, reply.ended) == ([tokens[0], EOS], True)
