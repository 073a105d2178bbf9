"""An OpenAI-compatible server over stock transformers, with the habits and faults of real ones.

The first part of a request's path lists the habits, as in /few-logprobs+skewed/v1.
"""

import contextlib
import json
import math
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers

KEY = "sk-0123456789abcdef"
PENALTY = 2.0
NO_THOUGHTS = "<think>\n\n</think>\n\nGood day to you"
OPENAI_FIELDS = {
    *("model", "prompt", "messages", "max_tokens", "stream", "temperature", "logprobs"),
    *("logit_bias", "frequency_penalty", "presence_penalty"),
}
SPOILT = {
    "nans": lambda values: [None] * len(values),
    "one-nan": lambda values: [*values[:-1], math.nan],
    "minus-infinity": lambda values: [-math.inf] * len(values),
    "lowest-float": lambda values: [-3.4e38] * len(values),
    "few-and-infinite": lambda values: [-math.inf] * 3,
    "mostly-null": lambda values: values[:3] + [None] * (len(values) - 3),
    "mixed": lambda values: [None, -math.inf, -9999.0, -3.0] * (len(values) // 4),
    "all-equal": lambda values: [-5.0] * len(values),
    "all-zero": lambda values: [0.0] * len(values),
    "positive": lambda values: [value + 20 for value in values],
    "unnormalised": lambda values: [value - values[0] for value in values],
}
GARBAGE = "zq xv jj kq zz vx qq"


class Rejected(Exception):
    pass


class Model:
    def __init__(self, folder):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")
        self.healthy, self.skewed = (
            transformers.AutoModelForCausalLM.from_pretrained(folder).eval() for _ in range(2)
        )
        self.skewed.model.layers[1].mlp.down_proj.weight.data *= 1.5

    def answer(self, habits, route, body):
        """A list of events, if the request streams."""
        if "strict" in habits and (unknown := body.keys() - OPENAI_FIELDS - {"repetition_penalty"}):
            raise Rejected(400, f"extra inputs are not permitted: {unknown}")
        if body.get("logprobs", 0) > 20 and "sglang" not in habits:
            raise Rejected(400, "at most 20 logprobs")
        if route.startswith("api/"):
            return self.answer_as_ollama(habits, body)
        ids = self.prompt(habits, body, is_raw=not habits & {"ollama", "wraps"})
        penalty = 1.0
        if "penalises" in habits:  # from generation_config.json, or from the GGUF file
            name = "repeat_penalty" if "llama" in habits else "repetition_penalty"
            penalty = body.get(name, PENALTY)
        if "ollama" in habits:  # these routes have no field for it
            penalty = PENALTY
        text, reason, scores = self.generate(habits, ids, body["max_tokens"], penalty)
        choice = {"text": text, "message": message(habits, text), "finish_reason": reason}
        if body.get("logprobs") and not habits & {"text-only", "no-logprobs"}:
            is_lost = "loses-logprobs" in habits and len(ids) > 20
            count = 0 if is_lost else body.get("top_logprobs", body["logprobs"])
            tops = [self.top(habits, step, count, len(ids)) for step in scores]
            choice["logprobs"] = {"top_logprobs": tops}
        usage = {"prompt_tokens": len(ids), "completion_tokens": len(scores)}
        reply = {
            "choices": [choice],
            "usage": None if "no-usage" in habits else usage,
            "system_fingerprint": "fp_ollama" if "ollama" in habits else None,
        }
        if not body.get("stream"):
            return reply
        tops = choice.pop("logprobs", {}).get("top_logprobs", [])
        steps = [{"choices": [{"text": "", "logprobs": {"top_logprobs": [top]}}]} for top in tops]
        return [*steps, reply]

    def answer_as_ollama(self, habits, body):
        if "gateway" in habits:
            raise Rejected(404, "not found")
        ids, options = self.prompt(habits, body, body.get("raw")), body["options"]
        penalty = options.get("repeat_penalty", PENALTY)
        text, reason, _ = self.generate(habits, ids, options["num_predict"], penalty)
        said = {"message": message(habits, text)} if "messages" in body else {"response": text}
        return {**said, "done": True, "done_reason": reason, "prompt_eval_count": len(ids)}

    def prompt(self, habits, body, is_raw):
        prompt = body.get("prompt", "")
        if not isinstance(prompt, str):
            if habits & {"text-only", "ollama", "wraps"}:
                raise Rejected(422, "prompt must be a string")
            return prompt[-20:] if "short-context" in habits else prompt
        if prompt and is_raw:
            return self.tokenizer(prompt)["input_ids"]
        messages = body.get("messages") or [{"role": "user", "content": prompt}]
        messages = [{**each, "content": plain(each["content"])} for each in messages]
        if "own-template" in habits:
            messages = [{"role": "system", "content": "Be brief."}, *messages]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def generate(self, habits, ids, steps, penalty):
        def steer(so_far, scores):
            if "wavers" in habits and so_far.shape[1] % 4 == 0:  # as if at a near-tie
                scores[0, scores.argmax()] = -math.inf
            if "strays-later" in habits and so_far.shape[1] >= len(ids) + 8:
                scores[0, scores.topk(10).indices] = -math.inf
            if "empty-thoughts" in habits:
                said = self.tokenizer.decode(so_far[0])
                rest = next(
                    NO_THOUGHTS[at:]
                    for at in range(len(NO_THOUGHTS) - 1, -1, -1)
                    if said.endswith(NO_THOUGHTS[:at])
                )
                scores[0, self.tokenizer.encode(rest, add_special_tokens=False)[0]] = math.inf
            return scores

        output = (self.skewed if "skewed" in habits else self.healthy).generate(
            torch.tensor([ids]),
            max_new_tokens=steps,
            repetition_penalty=float(penalty),
            logits_processor=[steer],
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = output.sequences[0, len(ids) :].tolist()
        text = "" if "mute" in habits else self.tokenizer.decode(tokens, skip_special_tokens=True)
        reason = "stop" if tokens[-1] == self.tokenizer.eos_token_id else "length"
        return text, "abort" if "aborts" in habits else reason, torch.cat(output.logits)

    def top(self, habits, scores, count, length):
        top = scores.log_softmax(0).topk(count)
        by_text = habits & {"spells", "sglang"}
        keys = list(
            map(self.tokenizer.decode if by_text else "token_id:{}".format, top.indices.tolist())
        )
        values = top.values.tolist()
        if "sglang" in habits:  # these tokens have no twins, so lend one
            keys[100] = next((key for key in keys if has_twin(key)), keys[100])
        for habit, impossible in (("clamps", -9999.0), ("nulls", None)):
            if habit in habits:  # the scores after sampling at temperature 0
                values = [0.0] + [impossible] * (count - 1)
        for habit in habits & SPOILT.keys():
            if "later" not in habits or length > 20:  # the suite's first requests are shorter
                values = SPOILT[habit](values)
        scored = dict(zip(keys, values, strict=False))
        return dict(sorted(scored.items())) if "sorts" in habits else scored


def plain(content):
    return content if isinstance(content, str) else "\n".join(p["text"] for p in content or [])


def has_twin(spelling):
    return "a" <= spelling < "h"


def message(habits, text):
    """A reasoning parser's work. Where the template opens the thoughts, all is thought so far."""
    if "empty-thoughts" in habits:
        content = text.partition("</think>")[2].lstrip()
        return {"content": GARBAGE if "garbled-content" in habits else content}
    for field in habits & {"reasoning_content", "reasoning", "thinking"}:
        thoughts, content = text[: len(text) // 2], text[len(text) // 2 :]
        if "garbled-content" in habits:
            return {"content": GARBAGE, field: thoughts.strip()}
        if "garbled-thoughts" in habits:
            return {"content": content.strip(), field: GARBAGE}
        if "adds-content" in habits:
            return {"content": GARBAGE, field: text.strip()}
        if "loses-content" in habits:
            return {"content": None, field: thoughts.strip()}
        if "splits" in habits:
            return {"content": content.strip(), field: thoughts.strip()}
        return {"content": "" if field == "thinking" else None, field: text.strip()}
    return {"content": text}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": "mini"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        named, _, route = self.path[1:].partition("/")
        habits = set(named.split("+"))
        self.server.requests[named] += 1
        try:
            if "locked" in habits and self.headers["Authorization"] != f"Bearer {KEY}":
                raise Rejected(401, "wrong key")
            if "busy" in habits or ("busy-once" in habits and self.server.requests[named] == 1):
                raise Rejected(429, "slow down")
            if "broken" in habits:
                raise Rejected(500, f"engine died; request had {self.headers['Authorization']}")
            if (
                "hiccup" in habits
                and body.get("logprobs") == 20
                and named not in self.server.hiccups
            ):
                self.server.hiccups.add(named)
                raise Rejected(500, "a worker restarted")
            if "chokes-on-ids" in habits and isinstance(body.get("prompt"), list):
                raise Rejected(500, "'list' object has no attribute 'strip'")
            if route == "tokenize":
                raise Rejected(404, "not found")
            if "chat" in route and habits & {"no-chat", "broken-chat"}:
                raise Rejected(404 if "no-chat" in habits else 500, "no chat here")
            if "full" in habits:
                raise Rejected(500, "CUDA out of memory")
            if "slow" in habits:
                time.sleep(60)
            with self.in_traffic(habits, body) as habits:
                self.reply(200, self.server.model.answer(habits, route, body))
        except Rejected as rejected:
            self.reply(rejected.args[0], {"error": {"message": rejected.args[1]}})

    @contextlib.contextmanager
    def in_traffic(self, habits, body):
        """Adds `skewed` where a habit makes the answer depend on other requests."""
        server, prompt = self.server, body.get("prompt", "")
        server.waiting.append(self)
        with server.turn:
            before, server.last = server.last, body
            earlier = before.get("prompt", "")
            occasions = {
                "mixes-rows": len(server.waiting) > 8,
                "stale-prefix": before.get("max_tokens") == 4 and earlier[:8] == prompt[:8],
                "streams-another": body.get("stream"),
                "keeps-cancelled": before.get("stream") and before["max_tokens"] > 100,
            }
            try:
                yield habits | {"skewed" for habit in habits if occasions.get(habit)}
            finally:
                server.waiting.remove(self)

    def reply(self, status, content):
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.end_headers()
            if isinstance(content, list):
                events = [*map(json.dumps, content), "[DONE]"]
                self.wfile.write("".join(f"data: {each}\n\n" for each in events).encode())
            else:
                self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder):
    """Yields a function from habits to the URL that has them."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.model, server.requests, server.hiccups = Model(folder), Counter(), set()
    server.turn, server.waiting, server.last = threading.Lock(), [], {}
    server.socket.listen(64)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield lambda habits: f"http://127.0.0.1:{server.server_port}/{habits}/v1"
    finally:
        server.shutdown()
        server.server_close()
