"""Faults of a server's template, tokenizer and parsers, for the proxy before a llama-server."""

import unicodedata

from benchmarks.servers.proxy import Fault, Refuse

_OWN_ROUTES = ("/tokenize", "/detokenize", "/apply-template")


class Together(Fault):
    def __init__(self, faults):
        self.faults = faults

    def request(self, call):
        for fault in self.faults:
            fault.request(call)

    def reply(self, call, reply):
        for fault in self.faults:
            reply = fault.reply(call, reply)
        return reply

    def events(self, call, events):
        for fault in self.faults:
            events = fault.events(call, events)
        return events


class ChangesMessages(Fault):
    """Both the chat route and the one that shows its prompt."""

    def request(self, call):
        for message in call.body.get("messages", []):
            self.change(message)


class OtherWord(ChangesMessages):
    """The prompt keeps its length."""

    def change(self, message):
        if isinstance(message["content"], str):
            message["content"] = message["content"].replace("make honey?", "make honey.")


class WritesNull(ChangesMessages):
    def change(self, message):
        if message["content"] is None and "tool_calls" not in message:
            message["content"] = "None"


class DropsResults(ChangesMessages):
    def change(self, message):
        if message["role"] == "tool":
            message["content"] = ""


class IgnoresThinking(Fault):
    def request(self, call):
        call.body.pop("chat_template_kwargs", None)


class ChatRouteAlone(Fault):
    """The route that shows the prompt is right, and is not what the chat route uses."""

    def request(self, call):
        if call.path.endswith("/chat/completions") and "bees" in str(call.body):
            call.body["messages"].insert(0, {"role": "system", "content": "Be brief."})


class ShowsNothing(Fault):
    def request(self, call):
        if call.path in _OWN_ROUTES:
            raise Refuse(404)


class Normalises(Fault):
    def request(self, call):
        if call.path == "/tokenize":
            call.body["content"] = unicodedata.normalize("NFC", call.body["content"])


class CleansSpaces(Fault):
    def reply(self, call, reply):
        if call.path == "/detokenize":
            reply["content"] = reply["content"].replace(" ,", ",")
        return reply


class RefusesTools(Fault):
    def request(self, call):
        if call.body.get("tools"):
            raise Refuse(400, "tools are turned off")


class NumbersAsText(Fault):
    def reply(self, call, reply):
        for choice in reply.get("choices", []):
            for each in choice.get("message", {}).get("tool_calls", []):
                function = each["function"]
                function["arguments"] = function["arguments"].replace(": 4", ': "4"')
        return reply


class StreamLosesBrace(Fault):
    def events(self, call, events):
        for event in events:
            for choice in event["choices"]:
                for part in choice.get("delta", {}).get("tool_calls", []):
                    part["function"]["arguments"] = part["function"]["arguments"].replace("}", "")
            yield event
