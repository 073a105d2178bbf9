"""What is known of a reply before a server gives it, and how far rounding cannot change it."""

from dataclasses import dataclass, replace

from conformance.oracle.choices import Choices
from conformance.oracle.tolerance import unfit_dtype
from conformance.oracle.trace import Expected, Finding
from conformance.worker.protocol.exchanges import Exchange
from conformance.worker.protocol.plain_replies import PlainReply


@dataclass(frozen=True)
class Doubt(Finding):
    """A problem that a near-tie would explain. It stands only if the same answers keep coming."""

    @classmethod
    def unless(cls, is_certain: bool, finding: Finding) -> Finding:
        return finding if is_certain else cls(**vars(finding))


@dataclass(frozen=True)
class Foreseen:
    """The start of a greedy reply. By default nothing is known of it."""

    pieces: tuple[str, ...] = ()  # what each token adds to the text
    ends: bool = False  # an end token follows them
    certain: int = 0  # the steps before the first near-tie; the end token is a step too
    prompt_tokens: int | None = None

    def text(self, steps: int | None = None) -> str:
        return "".join(self.pieces[:steps])

    @property
    def certain_text(self) -> str:
        return self.text(self.certain)

    @property
    def is_certain_to_end(self) -> bool:
        return self.ends and self.certain > len(self.pieces)

    def steps_to(self, length: int) -> int | None:
        """How many tokens it takes to write so many characters."""
        counts = range(len(self.pieces) + 1)
        return next((steps for steps in counts if len(self.text(steps)) >= length), None)

    def for_prompt_of(self, exchange: Exchange) -> "Foreseen":
        """Nothing is certain if the server made another prompt. That is for other checks."""
        counted = exchange.usage.prompt_tokens if exchange.usage else None
        is_same = None in (counted, self.prompt_tokens) or counted == self.prompt_tokens
        return self if is_same else replace(self, certain=0)

    def shown_by(self, exchange: Exchange) -> "Foreseen":
        """The part that this reply bears out, so that wrong arithmetic is blamed elsewhere."""
        known = self.for_prompt_of(exchange)
        if exchange.content.startswith(self.text()):
            return known
        texts = (self.text(steps + 1) for steps in range(len(self.pieces)))
        steps = next(at for at, text in enumerate(texts) if not exchange.content.startswith(text))
        while steps and not self.pieces[steps - 1]:  # the text cannot show such a token
            steps -= 1
        return replace(
            known, pieces=self.pieces[:steps], ends=False, certain=min(known.certain, steps)
        )


UNFORESEEN = Foreseen()


def foreseen_from(path: Expected, reply: PlainReply) -> Foreseen:
    certain = 0
    if not unfit_dtype(path):
        choices, steps = Choices(path), len(reply.pieces) + reply.ends
        while certain < steps and choices.objection(certain, int(path.watched[certain][1])):
            certain += 1
    return Foreseen(tuple(reply.pieces), reply.ends, certain, len(path.prompt))
