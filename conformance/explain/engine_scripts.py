"""The values of the script that asks an engine or a server."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from conformance import shipped
from conformance.execution.cell.cell import Cell
from conformance.explain.investigation import Investigation
from conformance.explain.script_header import limit_values
from conformance.explain.script_settings import ScriptSettings
from conformance.oracle.tolerance import MEDIAN_FACTOR, tolerance
from conformance.oracle.trace import Expected
from conformance.references.service import ReferenceService
from conformance.results.outcome import Outcome
from conformance.worker.protocol.engines import TextOf
from conformance.worker.protocol.records import Floats, Settings
from conformance.worker.protocol.server_command import paths_of
from conformance.worker.protocol.tokenizer import DecodeIds
from conformance.worker.protocol.verdicts import Evidence

_STEPS, _SCORES = 8, 5


def candidates(
    cell: Cell, service: ReferenceService, found: Investigation, settings: ScriptSettings
) -> Iterator[Settings]:
    """Yields nothing for a private prompt, since an engine's script must hold the real prompt."""
    plan, wrong, step = cell.plan, found.wrong, found.step
    values: Settings = {
        **settings.shared_values,
        "source": plan.model.artifact or plan.model.source,
        "trust_remote_code": plan.model.trust_remote_code,
        "subject": "the model itself",
    }
    if plan.target.declaration.is_remote:
        values.update(_of_the_server(cell), reads_settings=False)  # its script imports json and os
    if plan.target.declaration.runs_the_model:
        files = service.checkpoints.of_target(plan).files
        values["folder"] = files.artifact or files.folder
        values["placeholders"] = paths_of(files)
    if wrong is None:
        yield {**values, "text": shipped.fixture("prompts")["sample"]["text"]}
        return
    path, detail = wrong.path, wrong.finding.detail
    if path.private or detail is None or step is None:
        return
    evidence = wrong.finding.evidence or Evidence.LOGITS
    values.update(evidence=evidence, prompt=path.prompt, forced=path.tokens[:step], budget=1)
    if detail.has_logit_errors:
        if plan.target.declaration.is_remote:  # some servers name a token only by its text
            values["spelt"] = cell.ask(DecodeIds([[token] for token in path.tokens]))
        yield {**values, **_of_scores(path, np.array(detail.errors, float))}
        return
    if evidence == Evidence.LOGITS:  # the scores were too damaged to be compared
        return
    logits = path.trace.logits[step]
    ties = path.watched[step][logits[0] - logits <= tolerance(path).near_tie].tolist()
    if plan.target.declaration.is_remote:  # a server answers in text
        # After a near-tie at an earlier step, the server was put back on the path.
        start = max(
            (at + 1 for at in range(step) if detail.tokens[at] != path.tokens[at]), default=0
        )
        before = path.tokens[start:step]
        texts = cell.ask(DecodeIds([[*before, token] for token in ties]))
        ties = [text.replace("\ufffd", "").strip() for text in texts]
        values.update(begun=path.prompt + path.tokens[:start], budget=len(before) + 1)
        if evidence == Evidence.TEXT:
            values["text"] = cell.ask(TextOf(values["begun"]))
    yield {**values, "expected": ties}


def _of_the_server(cell: Cell) -> Settings:
    """The settings with which the suite sent its requests to the server."""
    try:
        report = cell.load()
    except Outcome:  # `load` failed, so the simplest request shows the fault
        return {"settings": {"temperature": 0}}
    return vars(report.dialect)


def _of_scores(path: Expected, errors: Floats) -> Settings:
    """The expected scores at the steps with the largest errors.

    The script compares scores by rank and not by token, since servers spell tokens in many ways.
    """
    steps = sorted(np.argsort(-np.nan_to_num(errors, nan=np.inf))[:_STEPS].tolist())
    truth = path.trace.logits[steps, :_SCORES].astype(float)
    limit = tolerance(path).median
    floor = tolerance(replace(path, control=None, whole=None)).median
    if path.control is not None:
        rounding = path.control.logits[steps, :_SCORES] - truth
        limit = max(limit, MEDIAN_FACTOR * float(np.sqrt(rounding.var(axis=1).mean())))
    expected = dict(zip(steps, truth.round(5).tolist(), strict=True))
    return {"forced": path.tokens, "expected": expected, **limit_values(limit, floor)}
