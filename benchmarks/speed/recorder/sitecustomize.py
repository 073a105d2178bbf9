"""Writes down what a run asks of transformers, so that its rivals can ask for the same."""

import json
import os
from typing import Any


def note(**call: Any) -> None:
    with open(os.environ["RECORDED_CALLS"], "a") as file:
        file.write(json.dumps(call) + "\n")


def pytest_runtest_logstart(nodeid: str) -> None:
    note(call="test", name=nodeid)


def _record() -> None:
    import transformers

    generate = transformers.GenerationMixin.generate
    tokenizer = transformers.AutoTokenizer.from_pretrained
    model = transformers.AutoModelForCausalLM.from_pretrained

    def load_model(folder: str, **arguments: Any) -> Any:
        note(call="load", folder=folder, dtype=str(arguments["dtype"]).removeprefix("torch."))
        return model(folder, **arguments)

    def load_tokenizer(folder: str, **arguments: Any) -> Any:
        note(call="tokenizer", folder=folder)
        return tokenizer(folder, **arguments)

    def generate_and_note(self: Any, input_ids: Any, **arguments: Any) -> Any:
        output = generate(self, input_ids=input_ids, **arguments)
        length = getattr(output, "sequences", output).shape[1]
        plain = {key: value for key, value in arguments.items() if isinstance(value, int | float)}
        plain["max_new_tokens"] = length - input_ids.shape[1]
        mask = arguments["attention_mask"].tolist()
        note(call="generate", ids=input_ids.tolist(), mask=mask, arguments=plain)
        return output

    transformers.AutoModelForCausalLM.from_pretrained = load_model
    transformers.AutoTokenizer.from_pretrained = load_tokenizer
    transformers.GenerationMixin.generate = generate_and_note


if "CONFORMANCE_SCRATCH" in os.environ:  # in a worker
    _record()
