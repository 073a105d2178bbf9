"""Write a run's folder as it goes."""

from pathlib import Path
from typing import Any

from conformance.matrix.cells import Matrix
from conformance.results.case import CaseId
from conformance.results.folder import (
    Header,
    ModelRecord,
    RunWriter,
    TargetRecord,
    new_run_id,
    now,
)


def open_run(matrix: Matrix, planned: list[CaseId], folder: Path | None, here: Path) -> RunWriter:
    """Sources, options and variables are recorded as they are written, unexpanded."""
    document, written, scrubber = matrix.document, matrix.as_written, matrix.scrubber
    models, targets = {}, {}
    for name in dict.fromkeys(case.model for case in planned):
        model = written["models"][name]
        models[name] = ModelRecord(
            source=scrubber.text(str(model.get("source") or model.get("architecture"))),
            miniature=document.models[name].is_miniature,
        )
    for name in dict.fromkeys(case.target for case in planned):
        targets[name] = TargetRecord(
            device=document.targets[name].device,
            stack=document.targets[name].stack,
            options=scrubber.table(written["targets"][name].get("options", {})),
            env=scrubber.table(written["targets"][name].get("env", {})),
        )
    header = Header(
        run_id=new_run_id(),
        lab=scrubber.text(document.lab),
        started=now(),
        matrix=matrix.file.name,
        models=models,
        targets=targets,
        planned=planned,
    )
    return RunWriter(folder or here / "reports" / "runs" / header.run_id, header)


def record_probe(writer: RunWriter, target: str, facts: dict[str, Any]) -> None:
    targets = writer.header.targets
    targets[target] = TargetRecord.model_validate({**targets[target].model_dump(), **facts})
    writer.save_header()
