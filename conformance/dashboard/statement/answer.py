"""The top of a statement. It never says more than was measured."""

from collections.abc import Iterator
from datetime import datetime, timezone
from typing import NamedTuple

from conformance.dashboard.statement.extents import listed
from conformance.dashboard.statement.omissions import Omission, Why
from conformance.dashboard.statement.record import Record
from conformance.results.case import Case, Verdict
from conformance.results.opinions import has_one_opinion
from conformance.results.wording.phrases import counted

_MOST_NAMED = 3


class Caveat(NamedTuple):
    """A sentence that qualifies the answer, and the section that has the facts."""

    sentence: str
    section: str


class Answer(NamedTuple):
    """`verdict` is `pass` only for a pass with no qualifier."""

    verdict: Verdict
    label: str
    sentence: str
    caveats: list[Caveat]


def answer_of(record: Record, omissions: list[Omission]) -> Answer:
    target, tally = record.target, record.target.tally
    is_partial = any(each.why is Why.LEFT_OUT for each in omissions)
    verdict, label, finding = _finding(record, is_partial)
    is_stale = target.is_late or target.has_left_its_matrix
    is_cut = verdict is Verdict.FAIL and tally.counts[Verdict.NOT_RUN]
    qualifiers = {
        "interrupted": is_cut,
        "partial": is_partial and verdict is Verdict.KNOWN,
        "partly on weak evidence": record.weak and not verdict.is_red,
        "from several set-ups": record.is_mixed,
        "completeness not recorded": record.has_older_runs and label == "Pass",
        "out of date": is_stale,
    }
    words = [label, *(word for word, applies in qualifiers.items() if applies)]
    if verdict is Verdict.PASS and (is_partial or words[1:]):
        verdict = Verdict.KNOWN
    first, last = (day(origin.started) for origin in (record.runs[0], record.runs[-1]))
    when = f"On {first}" if first == last else f"From {first} to {last}"
    if record.is_mixed:
        when += ", in runs with different set-ups"
    device = {origin.target.device_name for origin in record.runs}
    name = target.name + f" ({next(iter(device))})" * (len(device) == 1 and None not in device)
    sentence = f"{when}, the target {name} {finding}."
    return Answer(verdict, ", ".join(words), sentence, list(_caveats(record, omissions)))


def day(time: datetime) -> str:
    return f"{time.astimezone(timezone.utc):%Y-%m-%d}"


def _finding(record: Record, is_partial: bool) -> tuple[Verdict, str, str]:
    """The verdict, its label, and the rest of a sentence that begins with the target."""
    tally = record.target.tally
    failed, errors = (tally.counts[each] for each in (Verdict.FAIL, Verdict.ERROR))
    due = counted(tally.planned - tally.skipped, "case")
    scope = _scope(record, [case for case in record.cases if case.verdict is not Verdict.SKIP])
    if failed:
        return Verdict.FAIL, "Fail", f"failed {failed:,} of {due}, {scope}"
    if tally.red:
        label = "Incomplete" if errors else "Interrupted"
        passed = f"; it passed {tally.passed:,}" * bool(tally.passed)
        finding = f"got no verdict in {tally.red:,} of {due}, {scope}{passed}"
        return Verdict.ERROR, f"{label}: no overall verdict", finding
    if not tally.tested:
        why = "it was absent" if record.target.origin.target.absent else "every case was skipped"
        return Verdict.SKIP, "Not tested", f"was not tested, because {why}"
    if tally.known:
        finding = f"passed {tally.passed:,} of {due} and failed {tally.known:,} in known ways"
        return Verdict.KNOWN, "Known failures", f"{finding}, {scope}"
    few = {1: "the 1 case that was", 2: "both cases that were"}
    cases = few.get(tally.passed, f"all {due} that were")
    return Verdict.PASS, "Partial pass" if is_partial else "Pass", f"passed {cases} run, {scope}"


def _scope(record: Record, cases: list[Case]) -> str:
    """Such as `with llama in bf16`. Dtypes are named only if every model had each of them."""
    cells = dict.fromkeys((case.model, case.dtype) for case in cases)
    if not cells:
        return ""
    models, dtypes = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    records = {each.name: each.record for each in record.models if each.name in models}.values()
    small = sum(each.miniature for each in records)
    cut = sum(bool(each.layers) and not each.miniature for each in records)
    if len(models) == 1:
        notes = ["a miniature with random weights"] * small + ["its first layers only"] * cut
    else:
        notes = [f"{counted(small, 'miniature')} with random weights"] * bool(small)
        notes += [f"{cut:,} cut to the first layers"] * bool(cut)
    names = listed(models) if len(models) <= _MOST_NAMED else counted(len(models), "model")
    names += f" ({', '.join(notes)})" * bool(notes)
    if len(cells) == len(models) * len(dtypes):
        return f"with {names} in {listed(dtypes)}"
    return f"with {names}, each in some of {listed(dtypes)}"


def _caveats(record: Record, omissions: list[Omission]) -> Iterator[Caveat]:
    yield from (Caveat(sentence, "runs") for sentence in _about_runs(record))
    tally = record.target.tally
    for count, rest, section in (
        (tally.counts[Verdict.ERROR], "could not be decided.", "failures"),
        (tally.counts[Verdict.NOT_RUN], "did not run, because the run ended first.", "not-run"),
        (tally.known, "failed in a way that the lab had listed as known.", "known"),
        (sum(len(each.cases) for each in record.weak), "passed on weak evidence.", "weak"),
    ):
        if count:
            yield Caveat(f"{counted(count, 'case')} {rest}", section)
    if not tally.tested:
        return
    left = [extent for each in omissions if each.why is Why.LEFT_OUT for extent in each.extents]
    if checks := list(dict.fromkeys(check for extent in left for check in extent.checks)):
        names = listed(checks) if len(checks) <= 2 * _MOST_NAMED else counted(len(checks), "check")
        yield Caveat(f"Left out, for some or all models: {names}.", "not-run")
    if any(not extent.checks for extent in left):
        yield Caveat("Some of the matrix's models or dtypes were not run at all.", "not-run")
    if count := sum(each.cases for each in omissions if each.why is Why.NOT_POSSIBLE):
        skipped = f"{counted(count, 'further case')} {'was' if count == 1 else 'were'} skipped."
        if any(map(has_one_opinion, record.cases)):
            skipped += " There was no second opinion on transformers itself."
        yield Caveat(skipped, "not-run")
    yield from (Caveat(sentence, "setup") for sentence in _about_setups(record))


def _about_runs(record: Record) -> Iterator[str]:
    target = record.target
    if absent := target.origin.target.absent:
        yield f"The target was absent: {absent.removesuffix('.')}."
    if target.is_late:
        yield "These results are out of date: other targets have run since, and this one has not."
    if target.has_left_its_matrix:
        yield "The target is no longer in its matrix."
    if later := target.night.absent_in:
        yield f"A later run, on {day(later.started)}, did not find this device."
    if record.is_mixed:
        yield "No single set-up earned all of these verdicts. Each one names its run."
    standing = record.standing
    if old := sum(map(standing.is_from_an_earlier_night, standing.origins.values())):
        yield f"The latest run did not repeat {counted(old, 'earlier red or known case')}."
    if record.has_older_runs and target.tally.tested:
        yield (
            "An earlier release recorded these results. It did not record its command, the size of "
            "fault that it could see, or every way in which a pass or a run was incomplete."
        )


def _about_setups(record: Record) -> Iterator[str]:
    targets = [origin.target for origin in record.runs]
    if record.is_of_a_live_model:
        yield "A model that was already loaded was judged, with whatever patches it had."
        yield "There was no second opinion, so a fault in transformers itself would not show."
    if names := [name for each in targets for name in each.modified]:
        yield f"Modified from the released package: {listed(names)}."
    if names := [name for each in targets for name in each.approximations]:
        yield f"The limits were widened for approximations that the lab declared: {listed(names)}."
    if names := [name for each in targets for name in each.accepted_fallbacks]:
        yield f"The lab accepted that these operators may run on the CPU: {listed(names)}."
