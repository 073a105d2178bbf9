"""Free replies of an engine or a server to prompts of ids."""

from dataclasses import field
from typing import Optional

from .frames import ModelRequest
from .records import Floats, Integers, Record, StrEnum
from .sampling import Sampler
from .verdicts import Cause

_TOKENS_A_TIMEOUT = 1024


class EngineKind(StrEnum):
    """Which program answers, as far as that decides how it is asked."""

    LLAMA_SERVER = "llama-server"
    VLLM = "vllm"  # as a server, or in the worker's process
    SGLANG = "sglang"
    OTHER = "other"


class SamplerStage(StrEnum):
    """One thing that a sampler does to the scores. Its value is its field in `EngineSampler`."""

    REPETITION_PENALTY = "repetition_penalty"
    FREQUENCY_PENALTY = "frequency_penalty"
    PRESENCE_PENALTY = "presence_penalty"
    TEMPERATURE = "temperature"
    TOP_K = "top_k"
    TOP_P = "top_p"
    MIN_P = "min_p"


class EngineSampler(Sampler):
    """The settings of an engine's sampler. No default changes the scores."""

    temperature: float = 1.0  # vLLM refuses more than 2
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # divides a seen token's logit, or multiplies a negative one
    frequency_penalty: float = 0.0  # taken from a token's logit for each time that it was seen
    presence_penalty: float = 0.0  # taken from a seen token's logit once

    def stages(self) -> list[SamplerStage]:
        """Those that these settings turn on."""
        neutral = vars(EngineSampler())
        return [each for each in SamplerStage if vars(self)[each.value] != neutral[each.value]]

    def __str__(self) -> str:
        said = [f"{each} {vars(self)[each.value]}" for each in self.stages()]
        return " and ".join(said) or "temperature 1.0"


class ReplyAbilities(Record):
    """What an engine does with `FreeReplies`."""

    # The stages that it is known to have, in its order. Each works on what the earlier ones left.
    sampler: list[SamplerStage] = field(default_factory=list)
    # The penalties for which the prompt's tokens count as seen. The reply's always do.
    penalises_prompt: list[SamplerStage] = field(default_factory=list)
    most_scores: int = 0  # of a step, by id
    # It has these tokens ruled out, before any stage, in a reply that must not stop. Scores are
    # from before that. If there are none, it writes its end token and goes on.
    banned: list[int] = field(default_factory=list)
    may_stop: bool = False  # at the end of a turn, though it was asked not to
    context: Optional[int] = None  # the most tokens of a prompt and its reply, if it tells
    sharing: int = 1  # how many replies at once may have to fit in that context together


class Wanted(Record):
    """One reply that is asked for."""

    prompt: list[int]
    steps: int
    sampler: Optional[EngineSampler] = None  # None is greedy
    seed: Optional[int] = None
    scores: int = 0  # how many of each step's highest to give; more than `most_scores` means all
    use_cache: bool = True  # False: ask the engine to compute the whole prompt
    stops: bool = False  # at the end of a turn, with the end token as its last


class TopScores(Record):
    """Each step's highest log-probabilities, best first, with ids of -1 and NaN where unknown.

    llama-server shows none at a step that ends inside a character. Only those of a greedy reply
    are sure to be the model's own: SGLang's are from after the temperature and the penalties.
    """

    ids: Integers
    logprobs: Floats


class FreeReply(Record):
    """What an engine wrote. A count is None if the engine does not tell it."""

    tokens: list[int]
    scores: Optional[TopScores] = None
    cached: Optional[int] = None  # the prompt's tokens that came from the prefix cache
    drafted: Optional[int] = None  # by speculative decoding
    accepted: Optional[int] = None  # of the drafted tokens
    # Why the reply is wrong whatever its tokens are, to follow "On NAME, ": it has a wrong length,
    # the prompt was cut, or the scores are those of no model.
    complaint: Optional[str] = None
    cause: Cause = Cause.MISMATCH


class FreeReplies(ModelRequest[list[FreeReply]]):
    """Have an engine continue the prompts, all at once if it can.

    It is inapplicable if `LoadReport.replies` is None, or if a sampler has a stage not in that.
    """

    wanted: list[Wanted]

    @property
    def timeouts(self) -> float:
        """A batch shows no progress until its replies end, so a long one gets more time."""
        return max(1, sum(each.steps for each in self.wanted) / _TOKENS_A_TIMEOUT)
