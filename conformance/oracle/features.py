"""Decide from an engine's own report whether a feature acted during a check."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from conformance.results.wording.phrases import counted
from conformance.worker.protocol.replies import FreeReply, Wanted

FEWEST_CHUNKS = 3  # a first, a last, and one that is neither
_LONGEST_QUOTE = 200


@dataclass
class Activity:
    """What an engine reported during the requests of one check."""

    replies: list[tuple[Wanted, FreeReply]] = field(default_factory=list)
    longest_prefill: int = 0  # the most tokens that one request had computed of its prompt
    rises: Counter[str] = field(default_factory=Counter)  # of each counter that the engine has
    log: str = ""
    earlier_log: str = ""
    is_private: bool = False  # the log may hold a private prompt


class Sign(NamedTuple):
    """Whether one sign of a feature was seen, and what the engine reported, as a sentence."""

    is_seen: bool
    said: str


def cache_hits(activity: Activity) -> Sign:
    counts = [reply.cached for _, reply in activity.replies]
    if all(count is None for count in counts):
        return Sign(False, "No reply had a count of cached tokens.")
    # One token may be a BOS that any two prompts share.
    hits = [count for count in counts if count and count > 1]
    said = f"{len(hits)} of {counted(len(counts), 'request')} took tokens from the prefix cache."
    if 2 * len(hits) <= len(counts):
        return Sign(False, f"{said} Over half must.")
    return Sign(True, f"{said} {_reused_replies(activity)} of them reused an earlier reply.")


def _reused_replies(activity: Activity) -> int:
    """How many requests had their cached tokens reach into what the engine wrote before."""
    count = 0
    begun: list[list[int]] = []
    for wanted, reply in activity.replies:
        cached = wanted.prompt[: reply.cached or 0]
        count += any(cached[: len(start)] == start for start in begun)
        begun += [wanted.prompt + reply.tokens[:2]] if reply.tokens[1:] else []
    return count


def drafts_in_replies(activity: Activity) -> Sign:
    drafted = sum(reply.drafted or 0 for _, reply in activity.replies)
    return _drafts(drafted, sum(reply.accepted or 0 for _, reply in activity.replies))


def drafts_in_counters(activity: Activity, drafted: str, accepted: str) -> Sign:
    if missing := [name for name in (drafted, accepted) if name not in activity.rises]:
        return risen(activity, missing[0])
    return _drafts(activity.rises[drafted], activity.rises[accepted])


def _drafts(drafted: int, accepted: int) -> Sign:
    if not drafted:
        return Sign(False, "The engine reported no drafted token.")
    said = f"The engine accepted {accepted:,} drafted tokens and rejected {drafted - accepted:,}."
    has_both = 0 < accepted < drafted
    return Sign(has_both, said + " Both must occur." * (not has_both))


def risen(activity: Activity, counter: str) -> Sign:
    if counter not in activity.rises:
        return Sign(False, f"The engine's metrics have no {counter}.")
    return Sign((rise := activity.rises[counter]) > 0, f"{counter} rose by {rise:,}.")


def logged(activity: Activity, pattern: str, only_during: bool = False) -> Sign:
    when = " during the check" * only_during
    text = activity.log if only_during else activity.earlier_log + activity.log
    if not (found := re.search(pattern, text, re.M)):
        return Sign(False, f"The engine logged nothing that matches '{pattern}'{when}.")
    if activity.is_private:
        return Sign(True, f"The engine logged a line that matches '{pattern}'{when}.")
    return Sign(True, f'The engine logged "{found[0].strip()[:_LONGEST_QUOTE]}"{when}.')


def chunks(activity: Activity, pattern: str) -> Sign:
    """The last size in the log counts, since an engine may adjust the one that it was given."""
    sizes = re.findall(pattern, activity.earlier_log + activity.log, re.M)
    if not (sizes and sizes[-1].isdecimal() and (size := int(sizes[-1]))):
        return Sign(False, f"The engine logged no chunk size that matches '{pattern}'.")
    count = -(-activity.longest_prefill // size)
    return Sign(
        count >= FEWEST_CHUNKS,
        f"The engine's chunks have {size:,} tokens, so a prompt of {activity.longest_prefill:,} "
        f"took {count:,}." + f" At least {FEWEST_CHUNKS} are needed." * (count < FEWEST_CHUNKS),
    )
