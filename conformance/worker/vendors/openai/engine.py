"""A model behind an OpenAI-compatible server, judged on the strongest evidence that it gives."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Callable

from ...checks.chat import conversation
from ...model.tokenizing import reads_the_clock, text_after
from ...protocol.chat import ForceChat, ObservedChat
from ...protocol.checkpoints import ModelFiles
from ...protocol.decoding import Complete, Force, ForcedPath, Observed
from ...protocol.engines import Follow, ForceOnBusyServer, ServerActivity
from ...protocol.exchanges import ApiRequest, Exchange, Send
from ...protocol.frames import Inapplicable, Refusal
from ...protocol.handlers import handles_in_engine
from ...protocol.loading import LoadReport, ServerDialect
from ...protocol.records import Messages
from ...protocol.verdicts import Evidence
from ...stacks.base import Stack
from ..engines.base import Engine, choices, complaining
from ..engines.http import Client, RequestRejected, unusable
from ..engines.logprobs import Top, choice_in, scores_along
from ..engines.runs import Run, steps_along, with_another_ending
from . import exchanges, thoughts
from .abilities import abilities_of, neutral_api
from .alignment import aligned, token_spelt
from .api import Api, OllamaApi, Reply

_STEPS_A_REQUEST, _CANCELLED_STEPS = 8, 256
_AT_LOAD = "that the server gave during `load`"
_NO_PLACEMENT = "A server does not show its device or its dtype, so neither was confirmed."
_ONLY_CHAT = "The server takes no plain prompt, so no check but `chat` can judge it."
_ONLY_FIRST_TOKENS = (
    "Each step was the first token of a request, so the server's later decoding steps were not "
    "judged here."
)
_CROWD_UNJUDGED = "The server gives no log-probabilities, so only one of the requests was judged."
_ONLY_LENGTH = "The server's chat template was compared only by the length of its prompt."
_NO_LENGTH = "The server does not count a prompt's tokens, so its chat template was not compared."
_NO_CHAT_ROUTE = "The server has no chat route, so each turn was judged as a plain completion."
_DATED = (
    "The model's chat template holds today's date, so the server's template and the replies of "
    "its chat route were not compared."
)
_PARSED = "What the server's reasoning parser drops, and where it ends a thought, were not judged."
_HIDDEN = "The chat route hides the model's thoughts, so the turn was judged as a plain completion."


class Server(Engine):
    """A model behind an OpenAI-compatible server."""

    def __init__(self, stack: Stack, files: ModelFiles) -> None:
        super().__init__(stack, files)
        self._client = client = Client(stack.options["url"], stack.options["api_key"])
        self._api = neutral_api(Api(client, stack.options["model"] or _only_model(client)))
        self._can = abilities_of(self._api, self.tokenizer)

    def report(self) -> LoadReport:
        summary = f"The server answers, {self._can.why}."
        gaps = [_NO_PLACEMENT, *([_ONLY_CHAT] if self._can.wraps_prompts else [])]
        dialect = ServerDialect(
            self._api.settings, self._can.asking, isinstance(self._api, OllamaApi)
        )
        return LoadReport(
            summary=summary,
            dialect=dialect,
            takes_batches=False,
            may_cache_prefixes=True,
            gaps=gaps,
        )

    @handles_in_engine(Send)
    def send(self, requests: list[ApiRequest], together: bool = False) -> list[Exchange]:
        return exchanges.send(self._client, self._api.model, self._api.settings, requests, together)

    @handles_in_engine(Complete)
    def complete(self, text: str, max_new_tokens: int) -> str:
        self._require_raw_prompts()
        return self._api.complete(text, max_new_tokens).text

    @handles_in_engine(Force)
    def force(self, paths: list[ForcedPath]) -> list[Observed]:
        return [self._force(path) for path in paths]

    def _force(self, path: ForcedPath) -> Observed:
        if self._can.evidence == Evidence.TEXT:
            return self.follow(path)
        return _with_gap(_ONLY_FIRST_TOKENS, self._step_by_step(path))

    def _step_by_step(self, path: ForcedPath) -> Observed:
        if self._can.flaw:
            return self._can.flaw.on(path, _AT_LOAD)
        replies = []
        for step in range(len(path.tokens)):
            prompt = path.prompt + path.tokens[:step]
            replies.append(self._api.complete(prompt, 1, **self._can.asking))
            if complaint := _prompt_mismatch(replies[-1], prompt):
                return complaining(path, Evidence.TOKENS, complaint)
        if self._can.evidence == Evidence.TOKENS:
            found = [token_spelt(self, path, at, reply) for at, reply in enumerate(replies)]
            unseen = [at for at, (_, is_seen) in enumerate(found) if not is_seen]
            return replace(choices(path, [t for t, _ in found], Evidence.TOKENS), unseen=unseen)
        tops = [reply.top for reply in replies]
        return scores_along(self, path, tops, self._can.width, self._can.asking["logprobs"])

    @handles_in_engine(Follow)
    def follow(self, path: ForcedPath) -> Observed:
        prompt = self._as_prompt(path.prompt)
        with self.stopwatch.lap() as lap:
            reply = self._api.complete(prompt, len(path.tokens))
            lap.tokens = 0 if reply.stopped else len(path.tokens)
        return self._read(path, reply)

    @handles_in_engine(ForceOnBusyServer)
    def force_on_busy_server(
        self, paths: list[ForcedPath], activity: ServerActivity
    ) -> list[Observed]:
        if self._can.flaw:
            return [self._can.flaw.on(paths[0], _AT_LOAD)]
        first = self._as_prompt(paths[0].prompt)
        if activity in (ServerActivity.STREAMED, ServerActivity.AFTER_CANCEL) and isinstance(
            self._api, OllamaApi
        ):
            raise Inapplicable("the suite does not read Ollama's own streaming format")
        if activity is ServerActivity.SAME_PREFIX:
            other = (
                first[:-9] + first[:20] if isinstance(first, str) else with_another_ending(first)
            )
            self._api.complete(other, 4)
        elif activity is ServerActivity.AFTER_CANCEL:
            self._api.cancel(first, _CANCELLED_STEPS)
        ask = self._api.streamed if activity is ServerActivity.STREAMED else self._api.complete
        if self._can.evidence != Evidence.LOGITS:
            return self._judged_by_text(paths, ask)
        with ThreadPoolExecutor(len(paths)) as pool:
            found = steps_along(paths, lambda runs: self._scored(runs, ask, pool))
        width, asked = self._can.width, self._can.asking["logprobs"]
        return [scores_along(self, *pair, width, asked) for pair in zip(paths, found)]

    def _judged_by_text(self, paths: list[ForcedPath], ask: Callable[..., Reply]) -> list[Observed]:
        """Only the first request is judged. The rest just load the server, so text will do."""
        others = self.decode_ids([path.prompt for path in paths[1:]])
        prompts = [self._as_prompt(paths[0].prompt), *others]
        with ThreadPoolExecutor(len(paths)) as pool:
            first, *_ = pool.map(ask, prompts, [len(path.tokens) for path in paths])
        found = self._read(paths[0], first)
        return [_with_gap(_CROWD_UNJUDGED, found) if others else found]

    def _scored(
        self, runs: list[Run], ask: Callable[..., Reply], pool: ThreadPoolExecutor
    ) -> list[list[tuple[int, Top]]]:
        """All requests are in flight at once. Only this thread uses the tokenizer."""
        free = {key: value for key, value in self._can.asking.items() if key != "logit_bias"}

        # llama-server answers 500 to a reply that begins inside a character.
        firsts = self.decode_ids([[run.path.tokens[run.start]] for run in runs])

        def tops(run: Run, first: str) -> list[Top]:
            steps = min(run.steps, _STEPS_A_REQUEST)
            found = [] if first.startswith("\ufffd") else ask(run.prompt, steps, **free).tops
            if len(found) != steps:  # at an EOS, or inside a character, steps go missing
                found = ask(run.prompt, 1, **self._can.asking).tops[:1]
            if not found:
                raise unusable(f"at step {run.start + 1} has no log-probabilities")
            return found

        def chosen(run: Run, step: int, top: Top) -> int:
            before = run.path.prompt + run.path.tokens[:step]
            return choice_in(self, before, run.path.watched[step].tolist(), top)

        return [
            [(chosen(run, step, top), top) for step, top in enumerate(found, run.start)]
            for run, found in zip(runs, list(pool.map(tops, runs, firsts)))
        ]

    @handles_in_engine(ForceChat)
    def force_chat(
        self,
        paths: list[ForcedPath],
        earlier: Messages,
        queries: list[str],
        replies: list[str],
        steps: int,
    ) -> ObservedChat:
        turns = [
            self._turn(path, conversation(earlier, queries, replies[:number]))
            for number, path in enumerate(paths)
        ]
        return ObservedChat(turns, replies)

    def _turn(self, path: ForcedPath, messages: Messages) -> Observed:
        """Judge a turn through the chat route if possible, since only that uses the template."""
        try:
            reply = self._api.chat(messages, len(path.tokens))
        except RequestRejected as rejected:
            if rejected.status not in (404, 405):
                raise
            return _with_gap(_NO_CHAT_ROUTE, self._force(path))
        if reads_the_clock(self.tokenizer):  # the server's date is not the reference's
            return _with_gap(_DATED, self._force(path))
        ends = (at for at, token in enumerate(path.tokens) if token in self.eos_ids)
        due = path.tokens[: next(ends, None)]
        is_parsed = thoughts.is_parsed(reply, *self.decode_ids([due]))
        if is_parsed and not _prompt_mismatch(reply, path.prompt):
            turn = self._read_parsed(path, reply, due)
        else:
            turn = self._read(path, reply)
        return _with_gap(_ONLY_LENGTH if reply.prompt_length else _NO_LENGTH, turn)

    def _read_parsed(self, path: ForcedPath, reply: Reply, due: list[int]) -> Observed:
        """Judge the text that the server's parser was given."""
        text = text_after(self.tokenizer, path.prompt[-8:], due)
        if thoughts.is_cut_from(reply, text):
            whole = replace(reply, text=text)
        elif thoughts.hides_thoughts(reply, *self.decode_ids([due])):
            return _with_gap(_HIDDEN, self._force(path))
        elif (plain := self._resumed(path, 0)) and thoughts.is_cut_from(reply, plain.text):
            whole = plain  # the reply left the path, perhaps at a near-tie that the parser hid
        else:
            whole = replace(reply, text=thoughts.with_tags(reply, text))
        return _with_gap(_PARSED, self._read(path, whole))

    def _read(self, path: ForcedPath, reply: Reply) -> Observed:
        if complaint := _prompt_mismatch(reply, path.prompt):
            return complaining(path, Evidence.TEXT, complaint)
        return aligned(self, path, reply, partial(self._resumed, path))

    def _resumed(self, path: ForcedPath, step: int) -> Reply | None:
        """Ask for the rest of the path from this step; None if that prompt cannot be sent."""
        ids = path.prompt + path.tokens[:step]
        try:
            prompt = self._as_prompt(ids)
        except Refusal:
            return None
        reply = self._api.complete(prompt, len(path.tokens) - step)
        return None if _prompt_mismatch(reply, ids) else reply

    def _as_prompt(self, ids: list[int]) -> str | list[int]:
        self._require_raw_prompts()
        return self.text_of(ids) if self._can.evidence == Evidence.TEXT else ids

    def _require_raw_prompts(self) -> None:
        if self._can.wraps_prompts:
            raise Inapplicable(
                "the server puts the prompts of /completions in its chat template, so it cannot "
                "be given the reference's prompt"
            )


def _with_gap(gap: str, observed: Observed) -> Observed:
    return replace(observed, gaps=[gap, *observed.gaps])


def _only_model(client: Client) -> str:
    try:
        served = [str(each["id"]) for each in client.ask("/models")["data"]]
    except (RequestRejected, LookupError, TypeError):
        served = []
    if len(served) != 1:
        raise Refusal(
            f"The server lists {', '.join(served[:5]) or 'no model'}: name one in "
            "`options.model`, and check that `url` ends where the API begins, as in /v1."
        )
    return served[0]


def _prompt_mismatch(reply: Reply, prompt: list[int]) -> str | None:
    if reply.prompt_length in (0, len(prompt)):
        return None
    cut = ", or its context is too short" if reply.prompt_length < len(prompt) else ""
    return (
        f"the server's prompt has {reply.prompt_length} tokens and the reference's has "
        f"{len(prompt)}. The server's tokenizer or chat template differs{cut}"
    )
