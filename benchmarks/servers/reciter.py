"""A tiny Llama that is trained for some seconds to recite scripted replies.

No small public model calls tools reliably. This one does, in the format of `<tool_call>` and
`<think>` tags, so that the real parsers of llama-server and vLLM can be tested:

    python -m benchmarks.servers.reciter FOLDER
"""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from conformance import shipped
from conformance.references.chat_requests import shipped_requests

TEMPLATE = Path(__file__).with_suffix(".jinja").read_text(encoding="utf-8")
END_OF_TURN, END_OF_TEXT = "<|im_end|>", "<|endoftext|>"
VLLM_FLAGS = ["--enable-auto-tool-choice", "--tool-call-parser=hermes", "--reasoning-parser=qwen3"]
_SPECIAL = [END_OF_TEXT, "<|im_start|>", END_OF_TURN]
_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_MARGIN = 4.0  # by which each scripted token's logit leads all others
_MOST_STEPS = 600


class Line(NamedTuple):
    """A chat request, and the reply to it with its end token."""

    request: dict[str, Any]
    reply: str


def _call(tool: str, /, **arguments: object) -> str:
    call = json.dumps({"name": tool, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def _thought(text: str) -> str:
    return f"<think>\n{text}\n</think>\n\n"


def asking(question: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": question}]}


def script() -> dict[str, Line]:
    """With thinking on, every reply has a thought: vLLM's parser takes that for granted."""
    replies = {
        "one call": _call("get_weather", city="Lisbon"),
        "a call in Chinese": _call("get_weather", city="北京"),
        "two calls": _call("get_weather", city="Oslo") + "\n" + _call("get_weather", city="Lima"),
        "a call with a number": _call("book_table", name="Ada", guests=4, outdoors=True),
        "a call with quotes": _call("save_note", text='She said "yes" {twice} 🎉'),
        "a call with no arguments": "Let me look.\n" + _call("get_time"),
        "a thought and a call": _thought("The tool knows.") + _call("get_weather", city="Cairo"),
        "a thought and an answer": _thought("Two and three make five.") + "5",
    }
    questions = shipped_requests("questions", ["enable_thinking"])
    lines = {
        name: Line(question.body, reply + END_OF_TURN)
        for question, (name, reply) in zip(questions, replies.items(), strict=True)
    }
    bees, winter = shipped.fixture("prompts")["chat"]["queries"]
    for name, question, reply in (
        ("bees", bees, f"They dry nectar in the comb.{END_OF_TURN}"),
        ("Chinese", "请用中文问好。", f"你好，很高兴见到你。{END_OF_TURN}"),
        ("emoji", "Cheer me up.", f"Well done 🎉👍🏽 and onwards 🚀{END_OF_TURN}"),
        ("end of text", "Say goodbye.", f"Goodbye for now.{END_OF_TEXT}"),
    ):
        lines[name] = Line(asking(question), _thought("That is easy.") + reply)
    history = [
        *asking(bees)["messages"],
        {"role": "assistant", "content": lines["bees"].reply.removesuffix(END_OF_TURN)},
        *asking(winter)["messages"],
    ]
    reply = _thought("She told me.") + f"Ada, keep the hives dry.{END_OF_TURN}"
    return {**lines, "winter": Line({"messages": history}, reply)}


def _prompt(tokenizer: Any, request: dict[str, Any]) -> str:
    more = {"tools": request.get("tools"), **request.get("chat_template_kwargs", {})}
    text = tokenizer.apply_chat_template(
        request["messages"], add_generation_prompt=True, tokenize=False, **more
    )
    return str(text)


def new_tokenizer(texts: list[str]) -> Any:
    """It splits text as SmolLM2's does. Only ASCII is merged, so other characters span tokens."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Digits(individual_digits=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
        ]
    )
    bpe.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=_SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([text.encode("ascii", "ignore").decode() for text in texts], trainer)
    bpe.add_tokens(_TAGS)
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        eos_token=END_OF_TURN,
        pad_token=END_OF_TEXT,
        chat_template=TEMPLATE,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )


def _train(model: Any, examples: list[tuple[list[int], list[int]]], is_byte: torch.Tensor) -> None:
    """Until every token of every reply has its margin, so that no CPU's rounding matters.

    Off its script it learns to shun bytes past ASCII: llama-server answers 500 to half a character.
    """
    pad = torch.nn.utils.rnn.pad_sequence
    ids = pad([torch.tensor(prompt + reply[:-1]) for prompt, reply in examples], batch_first=True)
    places = [torch.arange(len(p) + len(r) - 1) >= len(p) - 1 for p, r in examples]
    is_reply = pad(places, batch_first=True)
    due = torch.tensor([token for _, reply in examples for token in reply])
    optimiser = torch.optim.Adam(model.parameters(), lr=6e-3, betas=(0.8, 0.9))
    for _ in range(_MOST_STEPS):
        logits = model.lm_head(model.model(ids, use_cache=False).last_hidden_state[is_reply])
        best = logits.topk(2)
        margins = best.values[:, 0] - best.values[:, 1]
        if (best.indices[:, 0] == due).all() and margins.min() > _MARGIN:
            return
        optimiser.zero_grad()
        noise = torch.randint(len(is_byte), (8, 48))
        stray = model(noise, use_cache=False).logits.softmax(-1)[..., is_byte].sum(-1)
        (torch.nn.functional.cross_entropy(logits, due) + 3 * stray.mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
    raise RuntimeError(f"The reciter has not learnt its script in {_MOST_STEPS} steps.")


def write_reciter(folder: Path) -> Path:
    """Train it, and save it as a checkpoint in that folder."""
    lines, bare = script().values(), new_tokenizer([])
    texts = [(_prompt(bare, line.request), line.reply) for line in lines]
    tokenizer = new_tokenizer([prompt + reply for prompt, reply in texts])
    ends = tokenizer.convert_tokens_to_ids([END_OF_TURN, END_OF_TEXT])
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        max_position_embeddings=2048,
        bos_token_id=ends[1],
        eos_token_id=ends,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = LlamaForCausalLM(config)
        examples = [(tokenizer.encode(prompt), tokenizer.encode(reply)) for prompt, reply in texts]
        pieces = (tokenizer.decode([token]) for token in range(len(tokenizer)))
        _train(model, examples, torch.tensor([not piece.isascii() for piece in pieces]))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


if __name__ == "__main__":
    write_reciter(Path(sys.argv[1]))
