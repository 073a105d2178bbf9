"""Breaches of the chat contract, for the proxy to plant in a real server."""

import json
import re
import threading
import time

from benchmarks.servers.proxy import Fault, Refuse


def choice_of(reply):
    return (reply.get("choices") or [{}])[0]


def text_of(reply):
    choice = choice_of(reply)
    return (choice.get("message") or choice.get("delta") or {}).get("content") or choice.get(
        "text", ""
    )


def with_text(reply, text):
    choice = choice_of(reply)
    if message := choice.get("message") or choice.get("delta"):
        message["content"] = text
    elif "text" in choice:
        choice["text"] = text
    return reply


def changing(change):
    """A fault that changes the body of each request."""

    class Changes(Fault):
        def request(self, call):
            change(call.body)

    return Changes()


def answering(change):
    """A fault that changes each whole reply, and each event of a stream, that has a choice."""

    class Answers(Fault):
        def reply(self, call, reply):
            if "choices" in reply:
                change(call.asked, reply)
            return reply

        def events(self, call, events):
            return (self.reply(call, event) for event in events)

    return Answers()


def streaming(change):
    """A fault that changes each stream, as a list of events."""

    class Streams(Fault):
        def events(self, call, events):
            return change(list(events))

    return Streams()


def refusing(status, field):
    def refuse(body):
        if body.get(field):
            raise Refuse(status, f"{field} is not supported")

    return changing(refuse)


def keeping_stops(is_kept):
    def keep(body):
        if isinstance(body.get("stop"), list):
            body["stop"] = [stop for stop in body["stop"] if is_kept(body, stop)]

    return changing(keep)


def _ending(reply, reason):
    return choice_of(reply).get("finish_reason") == reason


def _calls_the_end_length(asked, reply):
    if _ending(reply, "stop") and "stop" not in asked:
        choice_of(reply)["finish_reason"] = "length"


def _calls_a_stop_string_length(asked, reply):
    if _ending(reply, "stop") and "stop" in asked:
        choice_of(reply)["finish_reason"] = "length"


def _calls_the_budget_stop(asked, reply):
    if _ending(reply, "length"):
        choice_of(reply)["finish_reason"] = "stop"


def _shows_the_end_token(asked, reply):
    if _ending(reply, "stop") and not asked.keys() & {"stop", "response_format"}:
        with_text(reply, text_of(reply) + "<eos>")


def _cuts_one_early(asked, reply):
    if _ending(reply, "stop") and "stop" in asked and not asked.get("stream"):
        with_text(reply, text_of(reply)[:-1])


def _counting(change):
    def count(asked, reply):
        if usage := reply.get("usage"):
            usage["completion_tokens"] = change(asked, usage["completion_tokens"])
            usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]

    return answering(count)


def _miscounts_the_total(asked, reply):
    if usage := reply.get("usage"):
        usage["total_tokens"] = usage["prompt_tokens"]


def _one_token_more(body):
    if "max_tokens" in body:
        body["max_tokens"] += 1


class LeaksStopIntoStream(Fault):
    """It holds nothing back, so the start of a stop string has gone out when the rest comes."""

    def events(self, call, events):
        for event in events:
            if _ending(event, "stop") and call.asked.get("stop"):
                leak = json.loads(json.dumps(event))
                choice_of(leak).update(finish_reason=None, delta={"role": "assistant"})
                leak.pop("usage", None)
                choice_of(leak)["text"] = call.asked["stop"][-1][:-1]
                yield with_text(leak, call.asked["stop"][-1][:-1])
            yield event


class LosesHeldTextAtTheEnd(Fault):
    def events(self, call, events):
        events = list(events)
        text = "".join(map(text_of, events))
        if any(stop.startswith(text[-2:]) for stop in call.asked.get("stop", ())) and text:
            with_text([event for event in events if text_of(event)][-1], "")
        return events


def _garble(text):
    """What comes of decoding each byte of a character alone."""
    return re.sub("[^\0-\x7f]", lambda found: "\ufffd" * len(found[0].encode()), text)


def _each_text(change):
    return streaming(lambda events: [with_text(e, change(text_of(e))) for e in events])


def _last_with_text(events):
    return max((at for at, event in enumerate(events) if text_of(event)), default=0)


def _drops_the_last_text(events):
    with_text(events[_last_with_text(events)], "")
    return events


def _finishes_early(events):
    """The finish reason comes with the first event, and not with the last."""
    (final,) = (choice_of(e) for e in events if choice_of(e).get("finish_reason"))
    choice_of(events[0])["finish_reason"], final["finish_reason"] = final["finish_reason"], None
    return events


def _each_choice(**fields):
    return streaming(lambda events: [choice_of(e).update(fields) or e for e in events])


def _without_usage(events):
    return [{key: value for key, value in e.items() if key != "usage"} for e in events]


def _counts_events(events):
    for usage in filter(None, (event.get("usage") for event in events)):
        usage["completion_tokens"] += 1
    return events


def _without_keyword(*keywords):
    def without(schema):
        if isinstance(schema, dict):
            return {key: without(value) for key, value in schema.items() if key not in keywords}
        return list(map(without, schema)) if isinstance(schema, list) else schema

    def change(body):
        if "response_format" in body:
            body["response_format"] = without(body["response_format"])

    return changing(change)


def _another_pattern(body):
    if "pattern" in (
        schema := body.get("response_format", {}).get("json_schema", {}).get("schema", {})
    ):
        schema["pattern"] = "^[a-z]{3}$"


def _in_a_fence(asked, reply):
    if "response_format" in asked:
        with_text(reply, f"```json\n{text_of(reply)}\n```")


class MaskBlocksTheBatch(Fault):
    """A free request gets the grammar of a constrained one that is in flight."""

    def __init__(self):
        self._bound = threading.Event()

    def request(self, call):
        if "response_format" in call.body:
            self._bound.set()
            time.sleep(0.5)
            self._bound.clear()
        elif call.body.get("max_tokens", 1) > 1 and self._bound.wait(0.25):
            call.body["json_schema"] = {"type": "object"}


RUNS_ON = changing(lambda body: body.update(ignore_eos=True))
GARBLES_STREAMS = _each_text(_garble)
IGNORES_SCHEMAS = changing(lambda body: body.pop("response_format", None))

# By check: each fault, and words of the message that it must get.
BREACHES = {
    "stops": {
        "runs-on": (RUNS_ON, "runs on past the end of the turn"),
        "end-is-length": (answering(_calls_the_end_length), "turn, `finish_reason` is wrong"),
        "shows-the-end-token": (answering(_shows_the_end_token), "the end of the turn"),
        "ignores-stops": (changing(lambda body: body.pop("stop", None)), "holds a stop string"),
        "only-the-first-stop": (
            keeping_stops(lambda body, stop: stop == body["stop"][0]),
            "holds a stop string",
        ),
        "no-stops-in-streams": (
            keeping_stops(lambda body, stop: not body.get("stream")),
            "streamed with a stop string",
        ),
        "no-stops-in-chats": (
            keeping_stops(lambda body, stop: "messages" not in body),
            "chat",
        ),
        "only-ascii-stops": (keeping_stops(lambda body, stop: stop.isascii()), "Chinese text"),
        "leaks-into-streams": (LeaksStopIntoStream(), "at a stop string, the text is wrong"),
        "cuts-one-early": (answering(_cuts_one_early), "at a stop string, the text is wrong"),
        "stop-is-length": (
            answering(_calls_a_stop_string_length),
            "at a stop string, `finish_reason` is wrong",
        ),
        "only-trims-at-a-stop": (
            _counting(lambda asked, count: asked.get("max_tokens") if "stop" in asked else count),
            "at a stop string, `usage`",
        ),
        "one-token-more": (changing(_one_token_more), "runs past its budget"),
        "budget-is-stop": (answering(_calls_the_budget_stop), "`finish_reason` is wrong"),
        "counts-one-less": (_counting(lambda asked, count: count - 1), "`usage` has the wrong"),
        "wrong-total": (answering(_miscounts_the_total), "not the sum of its parts"),
        "ignores-the-newer-budget": (
            changing(lambda body: body.pop("max_completion_tokens", None)),
            "runs past its budget of 5",
        ),
    },
    "stream": {
        "garbles": (GARBLES_STREAMS, "garbles a character"),
        "garbles-whole-replies-too": (
            answering(lambda asked, reply: with_text(reply, _garble(text_of(reply)))),
            "the whole reply garbles",
        ),
        "drops-split-characters": (
            _each_text(lambda text: text.encode("ascii", "ignore").decode()),
            "text differs",
        ),
        "drops-the-last-text": (streaming(_drops_the_last_text), "text differs"),
        "repeats-an-event": (streaming(lambda e: e[:2] + e[1:]), "text differs"),
        "never-finishes": (_each_choice(finish_reason=None), "has 0 finish reasons"),
        "finishes-each-event": (_each_choice(finish_reason="stop"), "finish reasons"),
        "finishes-early": (streaming(_finishes_early), "goes on after its finish reason"),
        "no-usage": (streaming(_without_usage), "has no `usage`"),
        "other-usage": (streaming(_counts_events), "`usage` is not the whole reply's"),
    },
    "schema": {
        "ignores-schemas": (IGNORES_SCHEMAS, "is not JSON"),
        "no-enum": (_without_keyword("enum"), "enum schema"),
        "no-bounds": (_without_keyword("minimum"), "`minimum`"),
        "no-pattern": (changing(_another_pattern), "`pattern`"),
        "in-a-fence": (answering(_in_a_fence), "is not JSON"),
        "mask-blocks-the-batch": (MaskBlocksTheBatch(), "a free reply changes"),
    },
}
