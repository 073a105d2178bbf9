"""What `run.json` says of a run as it begins."""

import os

from conformance import __version__, shipped
from conformance.execution.record.run_inputs import settings_digest
from conformance.execution.record.scope import scopes_of
from conformance.matrix.cells import Matrix
from conformance.results.case import CaseId
from conformance.results.folder import Header, ModelRecord, TargetRecord, new_run_id, now
from conformance.results.invocation import Invocation


def new_header(
    matrix: Matrix,
    planned: list[CaseId],
    inputs: dict[str, str],
    invocation: Invocation | None = None,
) -> Header:
    """Sources, options and variables are recorded as they are written, unexpanded."""
    document, written = matrix.document, matrix.as_written
    models, targets, is_shipped = {}, {}, matrix.file.parent == shipped.MATRICES
    for name in dict.fromkeys(case.model for case in planned):
        model = written["models"][name]
        models[name] = ModelRecord(
            source=str(model.get("source") or model.get("architecture")),
            miniature=document.models[name].is_miniature,
            wide=document.models[name].is_wide,
            layers=document.models[name].layers,
        )
    for name in dict.fromkeys(case.target for case in planned):
        table = written["targets"][name]
        targets[name] = TargetRecord(
            device=document.targets[name].device,
            stack=os.path.basename(document.targets[name].stack),
            options=table.get("options", {}),
            env=table.get("env", {}),
            approximations=document.targets[name].approximations,
            accepted_fallbacks=document.targets[name].accepted_fallbacks,
            imports=document.targets[name].imports,
            feature=document.targets[name].feature_name,
        )
    header = Header(
        suite_version=__version__,
        run_id=new_run_id(),
        lab=document.lab,
        started=now(),
        matrix=matrix.file.stem if is_shipped else matrix.file.name,
        matrix_file=None if is_shipped else str(matrix.file),
        invocation=invocation,
        models=models,
        targets=targets,
        settings_digest=settings_digest(matrix),
        scopes=scopes_of(matrix),
        inputs=inputs,
        planned=planned,
    )
    header.hide_secrets(matrix.scrubber)
    return header
