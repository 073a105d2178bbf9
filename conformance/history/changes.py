"""What changed for one target between two nights."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from conformance.history.nights import SUITE, Key, Night, Origin
from conformance.history.signatures import grouped, signatures
from conformance.results.case import EVIDENCE, Case, Verdict
from conformance.results.earlier_runs import records_gaps
from conformance.results.opinions import has_one_opinion
from conformance.results.scope import Scope
from conformance.results.wording.causes import result_in_words

_BROKEN = (Verdict.FAIL, Verdict.ERROR)
_DECIDED = (Verdict.PASS, Verdict.KNOWN, Verdict.FAIL)


class Change(NamedTuple):
    """A case that changed, and how."""

    case: Case  # as it is now; as it was, if it is no longer planned
    how: str  # in whole sentences
    mended: Case | None = None  # of a fix: the failure that is gone


class VersionChange(NamedTuple):
    """A package, a driver, the device or a setting that differs between two nights."""

    name: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.name} {self.before or '(empty)'} → {self.after or '(empty)'}"


@dataclass
class Changes:
    """The differences between two nights of a target, by kind."""

    regressions: dict[Key, Change] = field(default_factory=dict)
    flaky_failures: dict[Key, Change] = field(default_factory=dict)  # they passed the night before
    lost: dict[Key, Change] = field(default_factory=dict)
    fixes: dict[Key, Change] = field(default_factory=dict)
    others: dict[Key, Change] = field(default_factory=dict)
    references: dict[Key, Change] = field(default_factory=dict)
    versions: list[VersionChange] = field(default_factory=list)
    settings: list[VersionChange] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())


def compare(
    before: Night | None,
    after: Night | None,
    earlier: Mapping[Key, Case],
    flaky: Collection[Key] = (),
) -> Changes:
    """`earlier` has the cases of still earlier nights, for those that `before` left out."""
    changes = Changes()
    old_cases, new_cases = (night.cases if night else {} for night in (before, after))
    for key, new in new_cases.items():
        old = old_cases.get(key) or earlier.get(key)
        _sort(changes, key, old, new, key in flaky)
        if old and (how := changed_reference(old, new)):
            changes.references[key] = Change(new, how)
    if before:
        changes.lost |= _left_out(before, after)
    if before and after:
        changes.lost |= _still_left_out(before, after, earlier)
        changes.versions = version_changes(before.origin, after.origin)
        changes.settings = setting_changes(before.origin, after.origin)
    return changes


def _left_out(before: Night, after: Night | None) -> dict[Key, Change]:
    if after is None:
        how = f"The target has left no run since {before.origin.started:%Y-%m-%d}."
        tried = (pair for pair in before.cases.items() if pair[1].verdict is not Verdict.SKIP)
        return {key: Change(old, how) for key, old in tried}
    return {
        key: Change(old, "No longer in the run.")
        for key, old in before.cases.items()
        if key not in after.cases and old.verdict is not Verdict.SKIP
    }


def _still_left_out(before: Night, after: Night, earlier: Mapping[Key, Case]) -> dict[Key, Change]:
    """Cases that ran once and that the matrix still has, such as those of a shard gone silent."""
    scope = after.origin.scope or Scope()
    return {
        key: Change(old, "In the matrix, but in neither of the last two nights.")
        for key, old in earlier.items()
        if key not in after.cases and key not in before.cases
        if old.verdict is not Verdict.SKIP and scope.has_case(*key)
    }


def _sort(changes: Changes, key: Key, old: Case | None, new: Case, is_flaky: bool) -> None:
    was, now = old.verdict if old else None, new.verdict
    if is_flaky and (was, now) == (Verdict.PASS, Verdict.FAIL):
        changes.flaky_failures[key] = Change(new, _turn(old, new))
    elif (now in _BROKEN and was not in _BROKEN) or (was, now) == (Verdict.ERROR, Verdict.FAIL):
        # Also with no earlier verdict, or a failure after a night of absence would go unnoticed.
        changes.regressions[key] = Change(new, _turn(old, new))
    elif now is Verdict.NOT_RUN:
        changes.lost[key] = Change(new, f"{_turn(old, new)} {new.message}")
    elif old is None:
        return
    elif has_one_opinion(new):
        if was is not Verdict.SKIP:
            changes.others[key] = Change(new, _turn(old, new))
    elif was in _DECIDED and now not in _DECIDED:
        changes.lost[key] = Change(new, f"{_turn(old, new)} {new.message}")
    elif now is Verdict.PASS and was in (*_BROKEN, Verdict.KNOWN):
        if is_flaky:
            changes.others[key] = Change(new, f"{_turn(old, new)} It is flaky, so this is no fix.")
        else:
            changes.fixes[key] = Change(new, _turn(old, new), old)
    elif now is was is Verdict.PASS:
        _sort_passes(changes, key, old, new)
    elif {was, now} & {*_BROKEN, Verdict.KNOWN} and (was, old.cause) != (now, new.cause):
        changes.others[key] = Change(new, _turn(old, new))


def _turn(old: Case | None, new: Case) -> str:
    before = result_in_words(old) if old else "never run"
    return f"{before[0].upper()}{before[1:]} before; {result_in_words(new)} now."


def _sort_passes(changes: Changes, key: Key, old: Case, new: Case) -> None:
    if _weakness(new) > _weakness(old):
        how = f"The evidence fell from {old.evidence} to {new.evidence or 'none'}."
        changes.lost[key] = Change(new, how)
    elif gained := " ".join(gap for gap in new.gaps if gap not in old.gaps):
        # Gaps are counted, since the figures in their sentences may vary from night to night.
        if not records_gaps(old):
            how = f"The earlier release recorded no gaps, and this pass has one. {gained}"
            changes.others[key] = Change(new, how)
        elif len(new.gaps) > len(old.gaps):
            changes.lost[key] = Change(new, f"The pass has a new gap. {gained}")
        else:
            changes.others[key] = Change(new, f"The pass has a different gap. {gained}")


def alike(changes: Iterable[Change]) -> list[tuple[list[Case], str]]:
    """The cases that changed in the same way, the most first, each group with its sentences.

    Fixes are alike if they mend one fault, which is told in the words of its first case.
    """
    changes = list(changes)
    signed = signatures(change.mended for change in changes if change.mended)
    faults = {case.identity: signature for case, signature in signed}
    found = []
    for group in grouped(changes, lambda change: (change.how, faults.get(change.case.identity))):
        _, how, mended = group[0]
        what = f' The failure was "{mended.message}"' if mended and mended.message else ""
        found.append(([change.case for change in group], how + what))
    return found


def _weakness(case: Case) -> int:
    return EVIDENCE.index(case.evidence) if case.evidence in EVIDENCE else len(EVIDENCE)


def changed_reference(old: Case, new: Case) -> str | None:
    """How the reference changed, if it did. A case that has no digest counts as unchanged."""
    if old.model_digest and new.model_digest and old.model_digest != new.model_digest:
        return "The model's files changed."
    digests = old.reference_digest, new.reference_digest
    return "The reference changed." if all(digests) and digests[0] != digests[1] else None


def version_changes(before: Origin, after: Origin) -> list[VersionChange]:
    old, new = before.versions, after.versions
    if before.target.absent or after.target.absent:
        return []
    if {SUITE} in (old.keys(), new.keys()):  # a target that never started has reported nothing
        old, new = {SUITE: old[SUITE]}, {SUITE: new[SUITE]}
    if not (before.target.versions and after.target.versions):  # nor has a server that failed to
        old = {name: old[name] for name in old.keys() & new.keys()}
        new = {name: new[name] for name in new if name in old}
    return _differences(old, new)


def setting_changes(before: Origin, after: Origin) -> list[VersionChange]:
    changes = _differences(before.settings, after.settings)
    for model, new in after.target.served.items():
        old = before.target.served.get(model, new)
        changes += _differences(*({f"{model}'s {k}": v for k, v in s.items()} for s in (old, new)))
    return changes


def setup_changes(before: Origin, after: Origin) -> list[VersionChange]:
    return version_changes(before, after) + setting_changes(before, after)


def _differences(old: dict[str, str], new: dict[str, str]) -> list[VersionChange]:
    return [
        VersionChange(name, old.get(name, "none"), new.get(name, "none"))
        for name in {**new, **old}
        if old.get(name) != new.get(name)
    ]
