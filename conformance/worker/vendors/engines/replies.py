"""A free reply as an engine gives it, and as it crosses the pipe."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field, replace

import numpy as np

from ...protocol.frames import Inapplicable
from ...protocol.replies import FreeReply, ReplyAbilities, TopScores, Wanted
from .tops import Top, flaw_in


@dataclass(frozen=True)
class Written:
    """The tokens of a reply, with the scores of each step that shows any."""

    reply: FreeReply
    tops: list[Top] = field(default_factory=list)  # empty at a step that shows none
    stopped: bool = False  # by itself, before its budget was spent
    has_ids: bool = True  # without them, only the scores tell which tokens were chosen


def new_salt() -> str:
    """A prefix cache keeps apart the requests that have different salts."""
    return secrets.token_hex(16)


def require_samplers(wanted: list[Wanted], can: ReplyAbilities) -> None:
    asked = {stage for each in wanted if each.sampler for stage in each.sampler.stages()}
    if lacking := sorted(asked - set(can.sampler)):
        raise Inapplicable(f"the engine is not known to have {' or '.join(lacking)}")


def wrong_length(wanted: Wanted, written: Written) -> str | None:
    count = len(written.reply.tokens)
    if count == wanted.steps or (wanted.stops and written.stopped and 0 < count < wanted.steps):
        return None
    return f"the reply has {count} tokens, but {wanted.steps} were requested"


def free_reply(wanted: Wanted, written: Written, can: ReplyAbilities) -> FreeReply:
    reply, wanted = written.reply, replace(wanted, stops=wanted.stops or can.may_stop)
    if complaint := reply.complaint or wrong_length(wanted, written):
        return replace(reply, complaint=complaint)
    if not (width := min(wanted.scores, can.most_scores)):
        return reply
    ids = np.full((len(reply.tokens), width), -1)
    logprobs = np.full(ids.shape, np.nan, dtype=np.float32)
    for step, top in enumerate(written.tops[: len(ids)]):  # an end token may have only scores
        if flaw := flaw_in(top):
            return replace(reply, complaint=flaw.said(f"at step {step + 1}"), cause=flaw.cause)
        for rank, (token, score) in enumerate(sorted(top, key=lambda pair: -pair[1])[:width]):
            ids[step, rank], logprobs[step, rank] = token, score
    return replace(reply, scores=TopScores(ids, logprobs))
