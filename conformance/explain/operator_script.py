"""Write a script that shows one call of an operator wrong, with torch alone."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from conformance.execution.cell.cell import Cell
from conformance.explain.investigation import Investigation
from conformance.explain.script_header import ScriptHeader, script_template, what_is_wrong
from conformance.oracle.operators import limits_of
from conformance.results.outcome import Outcome
from conformance.supervisor.errors import WorkerError
from conformance.worker.protocol.hosts import RunScript
from conformance.worker.protocol.watching import SaveCall

_STANDARD_ERRORS = 3.0  # a script makes one test of the gain


def operator_script(
    cell: Cell, found: Investigation, header: ScriptHeader, inputs: Path
) -> tuple[str | None, str]:
    """Return the script and a remark on it, or None and a reason. Its tensors go to `inputs`."""
    if found.is_private:
        return None, "its inputs would come from a private prompt."
    try:
        source, remark = _proven(cell, found, header, inputs)
    except (Outcome, WorkerError) as error:
        source, remark = None, f"the script could not be tried on the target ({error})."
    if source is None:
        inputs.unlink(missing_ok=True)
    return source, remark


def _proven(
    cell: Cell, found: Investigation, header: ScriptHeader, inputs: Path
) -> tuple[str | None, str]:
    operator, target = found.operators[0], cell.plan.target
    calls = max(operator.by_shape, key=lambda each: each.used).calls
    call = cell.ask(SaveCall(found.watched, cell.plan.approximations, calls.name, calls.shapes))
    if call is None:
        return None, "the model did not make that call when it was run again."
    cell.loaded.save_spool(inputs)
    package = target.declaration.torch_extension
    values = {
        "device": "hpu" if target.kind == "hpu" else target.device,
        "package": "habana_frameworks.torch.core" if target.kind == "hpu" else package,
        "imports": target.imports,
        "call": call,
        "limits": limits_of(call.sums, calls.epsilon, _STANDARD_ERRORS),
        "ideal_gain": call.sums.ideal_slope / (call.sums.signal or 1),
    }
    header = replace(header, sentences=[str(operator.problem)], file=inputs.with_suffix(".py").name)
    source = partial(
        header.render, script_template("operator"), values, "noise near 1, and no gain"
    )
    actual = what_is_wrong(cell.loaded.run_script(RunScript(source(None), {}), inputs))
    if actual is None:
        return None, "the same call is right when it is made with torch alone, outside the stack."
    size = f"{inputs.stat().st_size / 1e6:,.1f} MB"
    return source(actual), f"With {inputs.name} ({size}) beside it, it shows: {actual}"
