"""Run folders written directly, for the tests of all that reads them."""

from datetime import datetime, timedelta, timezone

from conformance.results.case import Case, CaseId
from conformance.results.explanations import Explanation
from conformance.results.folder import Header, ModelRecord, TargetRecord
from conformance.results.inner_errors import ModuleError
from conformance.results.invocation import Invocation

RUN = Invocation(command="conformance run lab.toml")
HOSTILE = '</pre><script>alert(1)</script><img src=x onerror="y">{{ 7 * 7 }}'
MISMATCH = {"cause": "mismatch", "blame": "device", "stage": "compare", "tolerance_used": 3.0}


def case(verdict="pass", model="m", target="t", dtype="bf16", check="decode", **fields):
    """A failure is a mismatch, and a pass rests on logits, unless `fields` say otherwise."""
    usual = {"fail": MISMATCH, "known": MISMATCH, "pass": {"evidence": "logits"}}.get(verdict, {})
    identity = {"model": model, "target": target, "dtype": dtype, "check": check}
    return Case(**identity, verdict=verdict, **{**usual, **fields})


def explanation(model="m", target="t", dtype="bf16", errors=(), limit=1.0, **fields):
    """The first half of its modules are in prefill, and their names look like markup."""
    phases = ["prefill" if at < len(errors) // 2 else "decode" for at in range(len(errors))]
    modules = [
        ModuleError(name=f"<b>.{at}", phase=phases[at], error=error, limit=limit)
        for at, error in enumerate(errors)
    ]
    fields = {"summary": "It begins here.", "modules": modules, **fields}
    return Explanation(model=model, target=target, dtype=dtype, **fields)


def write_run(
    parent, day, *cases, lab="haifa", matrix="lab.toml", scopes=None, invocation=RUN, **target
):
    """A `not-run` case is planned and gets no line. A model named `*-mini` is a miniature."""
    started = datetime(2026, 1, 1, 2, tzinfo=timezone.utc) + timedelta(days=day - 1)
    folder = parent / f"run-{len(list(parent.glob('run-*')))}"
    header = Header(
        run_id=folder.name,
        lab=lab,
        started=started,
        matrix=matrix,
        models={c.model: ModelRecord(miniature=c.model.endswith("-mini")) for c in cases},
        targets={
            c.target: TargetRecord(**{"device": "hpu", "stack": "torch", **target}) for c in cases
        },
        scopes=scopes or {},
        invocation=invocation,
        planned=[CaseId(**c.cell._asdict(), check=c.check) for c in cases],
    )
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(header.model_dump_json(), encoding="utf-8")
    lines = [c.model_dump_json() + "\n" for c in cases if c.verdict.value != "not-run"]
    (folder / "cases.jsonl").write_text("".join(lines), encoding="utf-8")
    return folder
