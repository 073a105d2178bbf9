"""A log of whole requests for the reciter, and faults that only those requests meet."""

import json

from benchmarks.servers.proxy import Fault, Refuse

CANARY = "zebulon"
LINE_OF = {"chat": 1, "tools": 2, "schema": 3, "stops": 4, "stream": 5}  # that each check fails on


def lines(fixtures):
    """The canary is in every field. The reciter's template does not read `customer`."""
    shipped = json.loads((fixtures / "chat_requests.json").read_bytes())
    weather = {"name": "get_weather", **shipped["tools"]["get_weather"]}
    own_tool = {
        "name": f"find_{CANARY}",
        "description": CANARY,
        "parameters": {"type": "object", "properties": {CANARY: {"type": "string"}}},
    }
    call = {"id": CANARY, "function": {"name": own_tool["name"], "arguments": '{"zebulon": "x"}'}}
    schema = {
        "type": "object",
        "properties": {CANARY: {"$ref": "#/$defs/word"}},
        "required": [CANARY],
        "additionalProperties": False,
        "$defs": {"word": {"enum": [CANARY]}},
    }

    def line(check, content, thinks=False, **more):
        variables = {"enable_thinking": thinks, "customer": f"{CANARY}-{check}"}
        messages = [{"role": "user", "content": content}]
        return {"messages": messages, "chat_template_kwargs": variables, **more}

    history = line(
        "history",
        CANARY,
        tools=[{"type": "function", "function": own_tool}],
        tool_choice={"type": "function", "function": {"name": own_tool["name"]}},
    )
    history["messages"] += [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": CANARY, "tool_call_id": CANARY},
    ]
    bound = {"type": "json_schema", "json_schema": {"name": CANARY, "schema": schema}}
    question = shipped["questions"]["one call"]["messages"][0]["content"]
    return [
        line("chat", [{"type": "text", "text": CANARY}, {"type": "text", "text": "Hello"}]),
        {"custom_id": CANARY, "body": line("tools", question, tools=[weather])},
        line("schema", CANARY, response_format=bound),
        line("stops", "Say goodbye.", True, stop=[CANARY, "for n", "\n\n"], max_tokens=10**12),
        line("stream", "Cheer me up.", True, stop=CANARY, stream=True),
        history,
        {"prompt": "Monday", "stop": CANARY, "stream": True, "max_tokens": 4},
    ]


def _is_for(check, call):
    return f"{CANARY}-{check}" in json.dumps(call.asked)


class BreaksEachLine(Fault):
    """Each wrong answer holds the canary too."""

    def request(self, call):
        if _is_for("chat", call):
            call.body["messages"][0]["content"] = f"{CANARY.upper()}\nHello"
        if _is_for("stops", call):
            call.body.pop("stop", None)

    def reply(self, call, reply):
        for message in (choice.get("message", {}) for choice in reply.get("choices", [])):
            if _is_for("schema", call):
                message["content"] = json.dumps({CANARY: f"not {CANARY}"})
            if _is_for("stream", call):
                message["content"] += CANARY
            for each in message.get("tool_calls", []) if _is_for("tools", call) else ():
                each["function"]["arguments"] = json.dumps({"city": CANARY})
        return reply


class QuotesTheRequest(Fault):
    """As a server does in its errors."""

    def __init__(self, status):
        self._status = status

    def request(self, call):
        if "customer" in call.body.get("chat_template_kwargs", {}):
            raise Refuse(self._status, json.dumps(call.body))
