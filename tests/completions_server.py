"""An OpenAI-compatible server over stock transformers, with the habits and faults of real ones.

The first part of a request's path lists the habits, as in /few-logprobs+skewed/v1.
"""

import contextlib
import json
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers

KEY = "sk-0123456789abcdef"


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
        if route == "chat/completions":
            messages = body["messages"]
            if "own-template" in habits:
                messages = [{"role": "system", "content": "Be brief."}, *messages]
            ids = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
            ids = ids["input_ids"]
        elif isinstance(body["prompt"], str):
            ids = self.tokenizer(body["prompt"])["input_ids"]
        elif "text-only" in habits:
            raise Rejected(422, "prompt must be a string")
        else:
            ids = body["prompt"]
        if body.get("logprobs", 0) > 20:
            raise Rejected(400, "at most 20 logprobs")
        output = (self.skewed if "skewed" in habits else self.healthy).generate(
            torch.tensor([ids]),
            max_new_tokens=body["max_tokens"],
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = output.sequences[0, len(ids) :].tolist()
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        choice = {"text": text, "message": {"content": text}, "logprobs": None}
        choice["finish_reason"] = "stop" if tokens[-1] == self.tokenizer.eos_token_id else "length"
        if body.get("logprobs") and not habits & {"text-only", "no-logprobs"}:
            is_lost = "loses-logprobs" in habits and len(ids) > 20
            top = output.logits[0][0].log_softmax(0).topk(0 if is_lost else body["logprobs"])
            spell = self.tokenizer.decode if "spells" in habits else "token_id:{}".format
            pairs = zip(map(spell, top.indices.tolist()), top.values.tolist(), strict=True)
            choice["logprobs"] = {"top_logprobs": [dict(pairs)]}
        return {"choices": [choice], "usage": {"prompt_tokens": len(ids)}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": "mini"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        named, _, route = self.path[1:].partition("/v1/")
        habits = set(named.split("+"))
        self.server.requests[named] += 1
        try:
            if "locked" in habits and self.headers["Authorization"] != f"Bearer {KEY}":
                raise Rejected(401, "wrong key")
            if "busy" in habits or ("busy-once" in habits and self.server.requests[named] == 1):
                raise Rejected(429, "slow down")
            if "broken" in habits:
                raise Rejected(500, f"engine died; request had {self.headers['Authorization']}")
            if "full" in habits:
                raise Rejected(500, "CUDA out of memory")
            if "slow" in habits:
                time.sleep(60)
            self.reply(200, self.server.model.answer(habits, route, body))
        except Rejected as rejected:
            self.reply(rejected.args[0], {"error": {"message": rejected.args[1]}})

    def reply(self, status, content):
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder):
    """Yields a function from habits to the URL that has them."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.model, server.requests = Model(folder), Counter()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield lambda habits: f"http://127.0.0.1:{server.server_port}/{habits}/v1"
    finally:
        server.shutdown()
        server.server_close()
