"""Breaches of the chat contract that a proxy plants in a server's requests and replies."""

import re
import threading
import unicodedata

from benchmarks.servers.proxy import Fault

_TEXTS = ("text", "content", "reasoning_content")


def _part(choice):
    """What holds the text and the calls, on either route, whole or streamed."""
    return choice.get("message") or choice.get("delta") or choice


def _calls(choice):
    return _part(choice).get("tool_calls") or []


def _retext(choice, change):
    part = _part(choice)
    part.update({key: change(part[key]) for key in _TEXTS if part.get(key)})


def in_requests(change):
    """`change` edits the body of each request."""

    class InRequests(Fault):
        def request(self, call):
            change(call.body)

    return InRequests


def in_streams(change):
    """`change` edits the choice of each event."""

    class InStreams(Fault):
        def events(self, call, events):
            for event in events:
                for choice in event.get("choices") or []:
                    change(choice)
                yield event

    return InStreams


def in_replies(change):
    """`change` edits each choice, whole or streamed, so that streams still join to the whole."""

    class InReplies(in_streams(change)):
        def reply(self, call, reply):
            for choice in reply.get("choices") or []:
                change(choice)
            return reply

    return InReplies


def decode_tokens_alone(choice):
    """Each of the reciter's characters past ASCII is a token for each byte."""
    _retext(choice, lambda text: text.encode().decode("ascii", "replace"))


def strip_leading_space(choice):
    _retext(choice, lambda text: text.removeprefix(" "))


def lose_closing_brace(choice):
    for call in _calls(choice):
        function = call.get("function") or {}
        function["arguments"] = function.get("arguments", "").removesuffix("}")


def keep_first_call(choice):
    if calls := _calls(choice):
        _part(choice)["tool_calls"] = [call for call in calls[:1] if not call.get("index")]


def numbers_as_strings(choice):
    for call in _calls(choice) if "message" in choice else ():
        function = call["function"]
        function["arguments"] = re.sub(r'(?<=":) ?(\d+)', r' "\1"', function["arguments"])


def finishing_with(wrong, in_place_of):
    def change(choice):
        if choice.get("finish_reason") == in_place_of:
            choice["finish_reason"] = wrong

    return in_replies(change)


def keep_first_stop(body):
    if isinstance(body.get("stop"), list):
        del body["stop"][1:]


def ignore_stop_in_streams(body):
    if body.get("stream"):
        body.pop("stop", None)


def one_token_more(body):
    for key in {"max_tokens", "max_completion_tokens"} & set(body):
        body[key] += 1


def normalise_text(body):
    for key in ("prompt", "content"):
        if isinstance(body.get(key), str):
            body[key] = unicodedata.normalize("NFC", body[key])


def ignore_schemas(body):
    body.pop("response_format", None)
    body.pop("json_schema", None)


def ignoring_in_schemas(*keywords):
    def without(value):
        if isinstance(value, dict):
            return {key: without(item) for key, item in value.items() if key not in keywords}
        return list(map(without, value)) if isinstance(value, list) else value

    def change(body):
        body.update(
            {key: without(body[key]) for key in {"response_format", "json_schema"} & {*body}}
        )

    return in_requests(change)


class RunsOn(Fault):
    """After the end of its turn, the model begins the user's."""

    def reply(self, call, reply):
        for choice in [] if call.body.get("stop") else reply.get("choices") or []:
            if choice.get("finish_reason") == "stop" and "response_format" not in call.body:
                part, key = _part(choice), "text" if "text" in choice else "content"
                part[key] = (part.get(key) or "") + "\nuser\n"
        return reply

    def events(self, call, events):
        return (self.reply(call, event) for event in events)


class LosesLastText(Fault):
    """The last piece of a stream's text is never flushed."""

    def events(self, call, events):
        events = list(events)
        choices = [choice for event in events for choice in event.get("choices") or []]
        for choice in [each for each in choices if any(map(_part(each).get, _TEXTS))][-1:]:
            _retext(choice, lambda _: "")
        return events


class CountsEvents(Fault):
    """A stream's `usage` counts its events in place of its tokens."""

    def events(self, call, events):
        for count, event in enumerate(events):
            if usage := event.get("usage"):
                usage.update(completion_tokens=count, total_tokens=usage["prompt_tokens"] + count)
            yield event


class SharesAGrammar(Fault):
    """A free request gets the schema of a constrained one that is being answered."""

    def __init__(self):
        self._lock, self._in_flight = threading.Lock(), {}

    def request(self, call):
        with self._lock:
            if wanted := call.body.get("response_format"):
                if not call.body.get("stream"):
                    self._in_flight[id(call)] = wanted["json_schema"]["schema"]
            elif self._in_flight:
                call.body["json_schema"] = next(iter(self._in_flight.values()))

    def reply(self, call, reply):
        with self._lock:
            self._in_flight.pop(id(call), None)
        return reply
