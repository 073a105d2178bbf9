"""The prompts that a cell is judged on, and the parts of them that cannot be judged."""

from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING

from conformance.matrix.messages import CHANGE_A_REPLY, SPEECH_TEXT, Prompt
from conformance.oracle.trace import Expected
from conformance.references.questions import PROMPTS, STEPS, Question, own_question, with_an_image
from conformance.references.service import Reference
from conformance.results.case import Stage, Verdict
from conformance.results.outcome import Outcome
from conformance.results.wording.phrases import some_of
from conformance.worker.protocol.chat import Conversation
from conformance.worker.protocol.intake import DescribeIntake
from conformance.worker.protocol.tokenizer import UseTokenizer
from conformance.worker.protocol.verdicts import Cause

if TYPE_CHECKING:
    from conformance.execution.cell.cell import Cell


class CheckInputs:
    """The references of one kind, `prompts` or `chat`. Creating it records the cell's gaps."""

    def __init__(self, cell: "Cell", kind: str) -> None:
        self._cell, self._kind = cell, kind
        self.shipped, *parts = cell.reference(kind).parts
        self._intake = cell.ask(DescribeIntake())
        self._why_no = dict(self._intake.other_media)
        prompts = [each for each in cell.plan.prompts if own_question(kind, each)]
        self.own = list(zip(prompts, parts, strict=True))
        self.with_image: list[Expected] = []  # a shipped prompt, for a model that also sees
        if self._why_no.get("image") == "":
            self._add_images()
        for medium, why in self._why_no.items() if self._is_text else ():
            if why:
                cell.leaves_gap(f"The model also reads {medium}s, which were not judged: {why}.")
        gaps: dict[str, list[str]] = defaultdict(list)  # the prompts that have each
        for prompt, part in self.own:
            for gap in self._gaps_of(prompt, part):
                gaps[gap].append(prompt.name)
        for gap, names in gaps.items():
            cell.leaves_gap(f"For {some_of(names)}, {gap}.")

    @property
    def further_paths(self) -> list[Expected]:
        """The lab's own paths, and the shipped one with an image."""
        return self.with_image + [path for _, part in self.own for path in part.paths]

    def remarks(self) -> list[str]:
        """Sentences for a pass, about omissions that do not make it weak."""
        said = []
        if cut := [path.name for path in self.shipped.paths if self._is_cut(path)]:
            said.append(f"The model's context holds only the start of the shipped {some_of(cut)}.")
        keys = [
            "those of a private file" if prompt.private else f"`{key[:40]}`"
            for prompt, _ in self.own
            for key in (*prompt.unused_keys, *self._keys_for_no_check(prompt))
            if key not in CHANGE_A_REPLY or key in prompt.unused_keys
        ]
        return said + [f"These keys were not used: {some_of(keys, 8)}."] * bool(keys)

    def _keys_for_no_check(self, prompt: Prompt) -> list[str]:
        """Those of a whole request that no check can judge on this stack."""
        if not prompt.request or self._cell.plan.target.declaration.is_remote:
            return []
        judged = {"prompt", "messages", "tools"}
        if self._cell.is_engine:
            judged |= {"response_format", "stop", "max_tokens", "max_completion_tokens"}
        return [key for key in prompt.request.body if key not in judged]

    def _add_images(self) -> None:
        """Not computed ahead, since only the loaded model shows whether it takes an image."""
        asked: dict[int | None, Question] = {None: with_an_image()} if self._is_text else {}
        for at, (prompt, _) in enumerate(self.own):
            if prompt.medium and prompt.medium.kind == "image":
                seen = replace(prompt, medium=replace(prompt.medium, through_processor=True))
                if question := own_question(self._kind, seen):
                    asked[at] = question
        try:
            answers = self._cell.answers(list(asked.values())) if asked else []
        except Outcome as outcome:
            if outcome.cause == Cause.NO_REFERENCE:
                self._why_no["image"] = "the store has no reference with an image"
            elif outcome.verdict is Verdict.SKIP:
                self._why_no["image"] = f"the reference takes no image ({outcome.reason})"
            else:
                raise
            return
        for place, answer in zip(asked, answers, strict=True):
            if place is None:
                self.with_image = answer.paths
            else:
                self.own[place] = self.own[place][0], answer

    @property
    def _is_text(self) -> bool:
        return self._kind == PROMPTS

    def _is_cut(self, path: Expected) -> bool:
        return self._is_text and _fills_context(path, self._intake.positions)

    def _gaps_of(self, prompt: Prompt, part: Reference) -> list[str]:
        if not part.paths:
            return [f"nothing was judged: {part.reply_as(Conversation).skip}"]
        path, medium = part.paths[0], prompt.medium
        keys = [key for key in self._keys_for_no_check(prompt) if key in CHANGE_A_REPLY]
        left_out = (*prompt.left_out, *(f"the key `{key}`" for key in keys))
        gaps = [f"the model was not given {what}" for what in left_out]
        if self._is_cut(path):
            gaps.append(_cut_to(self._intake.positions))
        if medium and (path.medium is None or path.medium.kind != medium.kind):
            why = self._why_no.get(medium.kind) or (
                "the model's chat template has no place for one"
                if medium.kind in self._why_no or self._cell.usual_medium == medium.kind
                else "the model takes none"
            )
            gaps.append(f"the {medium.kind} was not judged: {why}")
        elif medium and (heard := self._intake.seconds) and medium.seconds() > heard:
            gaps.append(f"only the first {heard:g} seconds of the audio were judged")
        if self._cell.usual_medium == "audio" and prompt.text != SPEECH_TEXT:
            gaps.append("the text was not judged: a speech model reads none")
        if not self._is_text:
            gaps += _conversation_gaps(prompt, part.reply_as(Conversation))
        return gaps


def state_cuts(cell: "Cell", paths: list[Expected]) -> None:
    """Record a gap if the texts of a lab's own check were cut to fit the model's context."""
    positions = cell.ask(DescribeIntake()).positions
    if cut := [path.name for path in paths if _fills_context(path, positions)]:
        cell.leaves_gap(f"For {some_of(cut)}, {_cut_to(positions)}.")


def state_cut_text(cell: "Cell", text: str, new_tokens: int) -> None:
    """Record a gap if a text that a lab's check completes does not fit the model's context."""
    positions = cell.ask(DescribeIntake()).positions
    if (
        positions is None or len(text.encode()) + new_tokens < positions
    ):  # a token is a byte or more
        return
    use = cell.loaded.ask(UseTokenizer(cell.checkpoint().files, {"": text}), Stage.TOKENIZE)
    if len(use.texts[""].ids) + new_tokens > positions:
        cell.leaves_gap(f"For a text that the check completes, {_cut_to(positions)}.")


def _fills_context(path: Expected, positions: int | None) -> bool:
    """A prompt is cut so that its reply ends where the context does."""
    return positions is not None and len(path.prompt) + STEPS >= positions


def _cut_to(positions: int | None) -> str:
    return f"only the start was judged: the model's context holds {positions:,} tokens"


def _conversation_gaps(prompt: Prompt, truth: Conversation) -> list[str]:
    gaps = [f"the model's chat template leaves out {what}" for what in truth.ignored or ()]
    roles = {turn["role"] for turn in prompt.messages or ()}
    is_own_chat = not truth.earlier and not truth.tools
    if is_own_chat and (prompt.tools or roles - {"user", "assistant"}):
        gaps.append("the model's own chat() was given no system message and nothing of tools")
    return gaps
