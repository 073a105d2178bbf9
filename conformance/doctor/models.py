"""Look for a matrix's models without downloading their weights, and find out their sizes."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

from conformance.matrix.cells import CellPlan
from conformance.references.checkpoints import has_other_source
from conformance.references.miniatures import build_request
from conformance.supervisor import environments
from conformance.supervisor.client import Environment, Worker
from conformance.supervisor.errors import WorkerError
from conformance.worker.protocol.checkpoints import (
    Availability,
    ModelFiles,
    ModelSize,
    SizeMiniature,
    Source,
    Survey,
)
from conformance.worker.protocol.frames import Request
from conformance.worker.protocol.hosts import HostReport, MeasureHost
from conformance.worker.protocol.server_command import why_unusable

_LONGEST_WAIT = 120.0
Wanted = tuple[str | None, str | None, str, int | None]  # source, revision, `load` as JSON, layers
Users = dict[str, tuple[CellPlan, bool]]  # by model: a cell, and whether this is its reference


@dataclass(frozen=True)
class SizedModel:
    """A real model or a wide miniature, with its size and the host of its reference."""

    cell: CellPlan
    size: ModelSize
    host: HostReport
    is_here: bool


@dataclass
class ModelSurvey:
    """Which of a matrix's models are unavailable, and how large the others are."""

    problems: dict[str, str] = field(default_factory=dict)  # by model
    sized: dict[str, SizedModel] = field(default_factory=dict)


def look_for_models(cells: list[CellPlan]) -> ModelSurvey:
    survey = ModelSurvey()
    places: dict[Environment, dict[Wanted, Users]] = {}
    for cell in {(cell.id.model, cell.id.target): cell for cell in cells}.values():
        model, reference = cell.model, cell.reference
        if cell.target.declaration.starts_server and not cell.why_excluded("load"):
            command = cast(list[str], cell.target.options["command"])
            if problem := why_unusable(command, model.artifact):
                survey.problems[cell.id.model] = problem
        if model.source is None and not model.is_wide:
            continue
        own = (model.source, model.revision, json.dumps(model.load, sort_keys=True), model.layers)
        true = (reference.source or own[0], reference.revision, *own[2:])
        for environment, wanted, is_reference in (
            (environments.for_files(cell.target), own, False),
            (environments.for_reference(cell), true if has_other_source(cell) else own, True),
        ):
            users = places.setdefault(environment, {}).setdefault(wanted, {})
            if is_reference or cell.id.model not in users:
                users[cell.id.model] = cell, is_reference
    for environment, sources in places.items():
        try:
            with Worker(environment) as worker:
                _look(lambda request: worker.ask(request, _LONGEST_WAIT), sources, survey)
        except WorkerError as error:
            for name in (name for users in sources.values() for name in users):
                survey.problems[name] = f"The search for this model failed: {error}"
    return survey


def _look(
    ask: Callable[[Request[Any]], Any], sources: dict[Wanted, Users], survey: ModelSurvey
) -> None:
    asked = [Source(name, rev, json.loads(load), n) for name, rev, load, n in sources if name]
    answers, host = iter(ask(Survey(asked))), ask(MeasureHost())
    for wanted, users in sources.items():
        found: Availability = next(answers) if wanted[0] else Availability()
        for name, (cell, is_reference) in users.items():
            model = cell.model
            needs_weights = is_reference and not model.is_miniature
            if problem := found.problem or (found.weights_fault if needs_weights else None):
                survey.problems[name] = problem
            elif needs_weights:
                survey.sized[name] = SizedModel(cell, found.size, host, found.is_here)
            elif is_reference and model.is_wide:
                files = ModelFiles(found.folder, "", model.trust_remote_code, model.auto_class)
                try:
                    size = ask(SizeMiniature(build_request(model, files)))
                    survey.sized[name] = SizedModel(cell, size, host, is_here=True)
                except WorkerError as error:
                    survey.problems[name] = str(error)
