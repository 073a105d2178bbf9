"""A model behind an OpenAI-compatible server, judged on the strongest evidence that it gives."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Callable

from ...protocol.artifacts import NamedFile
from ...protocol.chat import ForceChat, ObservedChat, conversation
from ...protocol.checkpoints import ModelFiles
from ...protocol.decoding import Complete, Force, ForcedPath, Observed
from ...protocol.engines import Follow, ForceOnBusyServer, ServerActivity
from ...protocol.exchanges import ApiRequest, Exchange, Send
from ...protocol.frames import Inapplicable, Refusal
from ...protocol.handlers import handles_in_engine
from ...protocol.loading import LoadReport, ServerDialect
from ...protocol.quality import ScorePassage
from ...protocol.records import Messages, Settings
from ...protocol.replies import EngineKind, Wanted
from ...protocol.templates import (
    DefaultSetting,
    FindDefaults,
    ScoreChat,
    ScoredChat,
    ShownPrompt,
    ShowPrompt,
)
from ...protocol.tokenizer import Spell, Spelling
from ...protocol.verdicts import Evidence
from ...stacks.base import Stack
from ..engines.base import Engine, complaining
from ..engines.forcing import Forcing, with_another_ending
from ..engines.http import Client
from ..engines.logprobs import flawed
from ..engines.replies import Written
from . import exchanges
from .abilities import abilities_of, kind_of, neutral_api
from .alignment import aligned
from .api import Api, OllamaApi, Reply, prompt_mismatch
from .chat.chat_turns import ChatTurns, with_gap
from .chat.defaults import changing_defaults
from .chat.text_routes import TextRoutes
from .dialects import LlamaDialect
from .identity import context_of, entry_of, listed_models, llama_property
from .passages import score_passage
from .served_file import named_file

_CANCELLED_STEPS = 256
_MOST_IN_FLIGHT = 64
_AT_LOAD = "that the server gave during `load`"
_NO_PLACEMENT = "A server does not show its device or its dtype, so neither was confirmed."
_ONLY_CHAT = "The server takes no plain prompt, so no check but `chat` can judge it."
_CROWD_UNJUDGED = "The server gives no log-probabilities, so only one of the requests was judged."


class Server(Engine):
    """A model behind an OpenAI-compatible server."""

    def __init__(self, stack: Stack, files: ModelFiles) -> None:
        super().__init__(stack, files)
        self._client = client = Client(stack.options["url"], stack.options["api_key"])
        models = listed_models(client)
        self.engine_kind = kind_of(models)
        self._api = neutral_api(Api(client, stack.options["model"] or _only_model(models)))
        self._can = abilities_of(self._api, self.engine_kind, self.tokenizer)
        self._dialect, replies = self._can.dialect, self._can.replies
        is_llama = self.engine_kind is EngineKind.LLAMA_SERVER
        self._text = TextRoutes(self, client, self._api, is_llama)
        # Unless --parallel is given, llama-server's slots share one context. It does not tell.
        slots = llama_property(client, "total_slots") if is_llama else None
        self.reply_abilities = replies and replace(
            replies,
            context=context_of(entry_of(models, self._api.model)),
            sharing=slots if type(slots) is int else 1,
        )

    def fallbacks(self) -> list[str]:
        return self.stack.fallbacks(None)

    def report(self) -> LoadReport:
        summary = f"The server answers, {self._can.why}."
        gaps = [] if self.stack.reports_placement else [_NO_PLACEMENT]
        gaps += [_ONLY_CHAT] if self._can.wraps_prompts else []
        scored = Wanted([], 1, scores=self._dialect.most_asked, use_cache=False, stops=True)
        dialect = ServerDialect(
            self._api.settings,
            self._dialect.reply_fields(scored),
            self._can.steering,
            is_llama=isinstance(self._dialect, LlamaDialect),
            is_ollama=isinstance(self._api, OllamaApi),
        )
        return replace(super().report(), summary=summary, dialect=dialect, gaps=gaps)

    @handles_in_engine(Send)
    def send(self, requests: list[ApiRequest], together: bool = False) -> list[Exchange]:
        return exchanges.send(self._client, self._api.model, self._api.settings, requests, together)

    def name_served_file(self) -> NamedFile:
        return named_file(self._api.client, self._api.model, self.stack.options)

    @handles_in_engine(Complete)
    def complete(self, text: str, max_new_tokens: int) -> str:
        self._require_raw_prompts()
        return self._api.complete(text, max_new_tokens).text

    def write(self, wanted: list[Wanted], is_streamed: bool = False) -> list[Written]:
        with ThreadPoolExecutor(_MOST_IN_FLIGHT) as pool:
            return list(pool.map(partial(self._dialect.write, is_streamed=is_streamed), wanted))

    @handles_in_engine(Force)
    def force(self, paths: list[ForcedPath]) -> list[Observed]:
        return [self._force(path) for path in paths]

    def _force(self, path: ForcedPath) -> Observed:
        if self._can.flaw:
            return flawed(path, self._can.flaw, _AT_LOAD)
        if forcing := self._forcing():
            # llama-server cuts every prompt into the same chunks, so it would only repeat its work.
            use_cache = bool(path.was_prefilled) and self.engine_kind is EngineKind.LLAMA_SERVER
            return replace(forcing, use_cache=use_cache).along([path])[0]
        wanted = Wanted(path.prompt, len(path.tokens), use_cache=False, stops=True)
        prompt = self._as_prompt(path.prompt)
        reply = self._api.complete(prompt, wanted.steps, **self._dialect.fields(wanted))
        # Ids can resume a reply anywhere, so then every step is asked for.
        found = self._read(path, reply, enough=0.5 if isinstance(prompt, str) else 1)
        return replace(found, evidence=self._can.evidence, cached=reply.cached)

    def _forcing(self) -> Forcing | None:
        """None if only a reply's text shows which tokens were chosen."""
        if self._can.evidence != Evidence.LOGITS and not self.reply_abilities:
            return None
        return Forcing(
            self,
            self.write,
            asked=self._dialect.most_asked,
            width=self._can.width,
            # Told to go on, llama-server rules the end token out, which would be a wrong choice.
            stops=self.engine_kind not in (EngineKind.VLLM, EngineKind.SGLANG),
            first_top=lambda wanted: self._dialect.ask(wanted, **self._can.steering).top,
        )

    @handles_in_engine(ScorePassage)
    def score_passage(self, path: ForcedPath) -> Observed:
        return score_passage(self, self._can, path, self._force)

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
            return [flawed(paths[0], self._can.flaw, _AT_LOAD)]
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
        is_streamed = activity is ServerActivity.STREAMED
        if self._can.evidence != Evidence.LOGITS or not (forcing := self._forcing()):
            ask = self._api.streamed if is_streamed else self._api.complete
            return self._judged_by_text(paths, ask)
        write = partial(self.write, is_streamed=is_streamed)
        return replace(forcing, write=write, use_cache=True).along(paths)

    def _judged_by_text(self, paths: list[ForcedPath], ask: Callable[..., Reply]) -> list[Observed]:
        """Only the first request is judged. The rest just load the server, so text will do."""
        others = self.decode_ids([path.prompt for path in paths[1:]])
        prompts = [self._as_prompt(paths[0].prompt), *others]
        with ThreadPoolExecutor(len(paths)) as pool:
            first, *_ = pool.map(ask, prompts, [len(path.tokens) for path in paths])
        found = self._read(paths[0], first)
        return [with_gap(_CROWD_UNJUDGED, found) if others else found]

    @handles_in_engine(ForceChat)
    def force_chat(
        self,
        paths: list[ForcedPath],
        earlier: Messages,
        queries: list[str],
        replies: list[str],
        steps: int,
    ) -> ObservedChat:
        chat = ChatTurns(self, self._api, self._force, self._read, self._resumed)
        turns = [
            chat.turn(path, conversation(earlier, queries, replies[:number]))
            for number, path in enumerate(paths)
        ]
        return ObservedChat(turns, replies)

    @handles_in_engine(ShowPrompt)
    def show_prompt(self, request: ApiRequest) -> ShownPrompt:
        return self._text.show_prompt(request)

    @handles_in_engine(ScoreChat)
    def score_chat(self, request: ApiRequest, path: ForcedPath) -> ScoredChat | None:
        return self._text.score_chat(request, path)

    @handles_in_engine(Spell)
    def spell(self, strings: list[str], as_prompt: bool = False) -> Spelling:
        return self._text.spell(strings, as_prompt, not self._can.wraps_prompts)

    @handles_in_engine(FindDefaults)
    def find_defaults(self, request: ApiRequest) -> list[DefaultSetting]:
        return changing_defaults(self._client, self._api, self.files.folder, request)

    def _read(self, path: ForcedPath, reply: Reply, enough: float = 0.5) -> Observed:
        if complaint := prompt_mismatch(reply, path.prompt):
            return complaining(path, Evidence.TEXT, complaint)
        return aligned(self, path, reply, partial(self._resumed, path), enough)

    def _resumed(self, path: ForcedPath, step: int) -> Reply | None:
        """Ask for the rest of the path from this step; None if that prompt cannot be sent."""
        ids = path.prompt + path.tokens[:step]
        try:
            prompt = self._as_prompt(ids)
        except Refusal:
            return None
        reply = self._api.complete(prompt, len(path.tokens) - step)
        return None if prompt_mismatch(reply, ids) else reply

    def _as_prompt(self, ids: list[int]) -> str | list[int]:
        self._require_raw_prompts()
        return self.text_of(ids) if self._can.evidence == Evidence.TEXT else ids

    def _require_raw_prompts(self) -> None:
        if self._can.wraps_prompts:
            raise Inapplicable(
                "the server puts the prompts of /completions in its chat template, so it cannot "
                "be given the reference's prompt"
            )


def _only_model(models: list[Settings]) -> str:
    served = [str(each["id"]) for each in models]
    if len(served) != 1:
        raise Refusal(
            f"The server lists {', '.join(served[:5]) or 'no model'}: name one in "
            "`options.model`, and check that `url` ends where the API begins, as in /v1."
        )
    return served[0]
