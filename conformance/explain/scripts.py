"""Write a script for a bug report, and offer it only once it has shown the fault."""

import json
import re
from collections.abc import Callable

import numpy as np

from conformance.catalogue import reproduction_of
from conformance.execution.cell.cell import Cell
from conformance.explain import engine_scripts, model_scripts
from conformance.explain.investigation import Investigation
from conformance.explain.script_header import (
    ScriptHeader,
    limit_values,
    script_template,
    stack_template,
    what_is_wrong,
)
from conformance.oracle.tolerance import MEDIAN_FACTOR
from conformance.references.service import ReferenceService
from conformance.results.case import Stage
from conformance.results.outcome import Outcome
from conformance.results.wording.text import one_line
from conformance.supervisor.errors import WorkerError
from conformance.worker.protocol.dtypes import fp32_floor
from conformance.worker.protocol.hosts import RunScript
from conformance.worker.protocol.records import Settings
from conformance.worker.protocol.verdicts import Cause

_HTTP_ERRORS = ("ServerError", "RequestRejected")  # the worker's names for urllib's HTTPError
_SCORES = re.compile(r"^No exception. Scores: ([-+\d.e, \[\]]*)$", re.M)


class Scripts:
    """Renders reproduction scripts, and runs each on the target to see that it shows the fault."""

    def __init__(
        self,
        cell: Cell,
        service: ReferenceService,
        header: ScriptHeader,
        step: Callable[[str], None],
    ) -> None:
        self._cell = cell
        self._service = service
        self._header = header
        self._step = step
        self._is_engine = cell.plan.target.declaration.is_engine
        self._template = stack_template(cell.plan.target.stack_name)

    def proven(self, found: Investigation, check: str) -> tuple[str | None, str]:
        """Return the script and a remark on it, or None and the reason why there is no script."""
        cell, failure, settings = self._cell, found.failure, self._header.settings
        assert failure is not None
        if self._template is None:
            return None, f"the {cell.plan.target.stack} stack has no template for a script."
        has_raised = failure.raised or failure.cause in (Cause.CRASH, Cause.HANG)
        own_script = None if self._is_engine else reproduction_of(check).script
        is_own = bool(own_script) and failure.stage is Stage.COMPARE and not found.wrong
        if not (found.wrong or is_own or (has_raised and failure.stage is not Stage.TOKENIZE)):
            return None, "a script feeds the model fixed tokens, and that does not show this fault."
        try:
            if self._is_engine:
                candidates = list(engine_scripts.candidates(cell, self._service, found, settings))
            else:
                candidates = list(
                    model_scripts.candidates(cell, self._service, found, check, settings)
                )
            for values in candidates:
                self._step(f"trying a script on {values['subject']}")
                if (found.wrong or is_own) and not (self._is_engine or self._add_expected(values)):
                    continue
                values["method"] = own_script if is_own else "forced"
                if actual := self._shown(self._source(values, found, None), found):
                    remark = f"It shows the fault on {values['subject']}: {actual}"
                    return self._source(values, found, actual), remark
        except (Outcome, WorkerError) as error:
            return None, f"the script could not be tried on the target ({error})."
        if not candidates:
            return None, "the prompt is private, or the engine shows too little for a comparison."
        return None, "the script was tried, and the fault did not show in its few steps."

    def _add_expected(self, values: Settings) -> bool:
        """Add the expected scores, by running the same script on stock transformers."""
        plan, template, scores = self._cell.plan, script_template("control"), []
        needs_control = plan.is_quantised or plan.id.dtype != "fp32"
        for is_control in (False, True)[: 1 + needs_control]:
            stock = model_scripts.on_stock(values, self._cell, is_control)
            script = RunScript(template.render(stock), self._header.settings.variables)
            done = self._service.computer.ask(plan, "", script)
            if not (printed := _SCORES.search(done.output)):
                return False
            scores.append(np.array(json.loads(printed[1])))
        rounding = float(np.sqrt((scores[-1] - scores[0]).var(axis=1).mean()))
        values.update(
            expected=scores[0].round(5).tolist(),
            **limit_values(MEDIAN_FACTOR * rounding, fp32_floor()),
        )
        return True

    def _shown(self, source: str, found: Investigation) -> str | None:
        """Run the script on the target. Describe the fault, or return None if it did not show."""
        done = self._cell.loaded.run_script(RunScript(source, self._header.settings.variables))
        assert found.failure is not None
        if done.status == 0:
            return None
        if found.failure.stage is Stage.COMPARE:
            return what_is_wrong(done)
        if found.failure.cause == Cause.HANG:
            return "it does not end" if done.status is None else None
        if raised := found.failure.raised:
            kind = "HTTPError" if raised in _HTTP_ERRORS else re.escape(raised)
            lines = re.findall(rf"^[\w.]*{kind}\b.*", done.errors, re.M)
            return one_line(lines[-1], 200) if lines else None
        is_a_crash = done.status is not None and "Traceback" not in done.errors
        return f"it dies with status {done.status}" if is_a_crash else None

    def _source(self, values: Settings, found: Investigation, actual: str | None) -> str:
        assert found.failure is not None and self._template is not None
        is_a_number = found.failure.stage is Stage.COMPARE
        due = "the values below" if found.wrong else '"right"' if is_a_number else "no error"
        return self._header.render(self._template, values, due, actual)
