"""What all reproduction scripts share: their templates, their opening comment and their verdict."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from functools import cached_property

import jinja2

from conformance import shipped
from conformance.explain.script_settings import ScriptSettings
from conformance.history.nights import package_versions
from conformance.matrix.cells import CellPlan, Matrix
from conformance.results.secrets.harmless import HIDDEN, Place
from conformance.results.wording.text import one_line
from conformance.worker.protocol.dtypes import FLOAT_DTYPES
from conformance.worker.protocol.hosts import ScriptResult
from conformance.worker.protocol.records import Settings
from conformance.worker.protocol.software import ProbeReport
from conformance.worker.protocol.stacks import vendor_folder

_VENDORS = shipped.PACKAGE / "worker" / "vendors"
_VERDICT = re.compile(r"^(.*): WRONG$", re.M)


def stack_template(stack: str) -> jinja2.Template | None:
    """The template in the stack's own folder, if it has one."""
    name = f"{vendor_folder(stack)}/script"
    return script_template(name) if (_VENDORS / f"{name}.py.jinja").is_file() else None


def script_template(name: str) -> jinja2.Template:
    loader = jinja2.FileSystemLoader([shipped.FIXTURES / "scripts", _VENDORS])
    templates = jinja2.Environment(
        loader=loader, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    templates.filters["py"] = ascii
    templates.globals["FLOAT_DTYPES"] = FLOAT_DTYPES
    return templates.get_template(f"{name}.py.jinja")


def limit_values(limit: float, floor: float) -> Settings:
    """A script's limit, which is never below the floor, and the reason for it."""
    reason = "twice the error that rounding alone causes on a CPU"
    if limit <= floor:
        reason = "the least that is ever allowed, since correct fp32 kernels differ a little"
    return {"limit": f"{max(limit, floor):.3g}", "limit_is": reason}


def what_is_wrong(done: ScriptResult) -> str | None:
    """The figures that a script printed before its verdict, if it found the answer wrong."""
    return verdict[1] if done.status and (verdict := _VERDICT.search(done.output)) else None


@dataclass(frozen=True)
class ScriptHeader:
    """The facts that a script's opening comment states."""

    plan: CellPlan
    matrix: Matrix
    probe: ProbeReport
    sentences: list[str]
    file: str  # the script's name

    @cached_property
    def settings(self) -> ScriptSettings:
        return ScriptSettings(self.plan, self.matrix.scrubber)

    def render(
        self, template: jinja2.Template, values: Settings, expected: str, actual: str | None
    ) -> str:
        """The whole script, without secrets."""
        plan, probe, scrubber = self.plan, self.probe, self.matrix.scrubber
        written = self.matrix.as_written["targets"][plan.id.target].get("env", {})
        variables = {**plan.target.stack_variables, **scrubber.table(written, Place.ENV)}
        body = template.render(values)
        variables |= {name: HIDDEN for name in self.settings.variables if name in body}
        versions = ", ".join(" ".join(pair) for pair in package_versions(probe).items())
        versions = versions and f", with {versions}"
        remarks = [
            f"{plan.id.model} in {plan.id.dtype} on {probe.device_name or plan.target.device}"
            + (f", driver {probe.driver}" if probe.driver else "")
            + f"{versions}.",
            " ".join(self.sentences),
            f"Expected: {expected}. Actual: {actual}.",
        ]
        texts = (one_line(scrubber.text(remark), 400) for remark in remarks if remark)
        lines = [
            line for text in texts for line in textwrap.wrap(text, 110, break_long_words=False)
        ]
        pairs = (f"{k}={shlex.quote(one_line(str(v), 4000))}" for k, v in variables.items())
        command = " ".join([*pairs, "python", shlex.quote(self.file)])
        lines.append(f"Run with: {command}")  # on one line, to be copied
        if HIDDEN in "".join(map(str, variables.values())):
            lines.append(f"Put your own value in place of each {HIDDEN}.")
        return scrubber.text(template.render(values, remarks=lines))
