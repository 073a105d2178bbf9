"""What `conformance.check` returns."""

from pathlib import Path

import jinja2

from conformance.dashboard.statement.pages import statement_file
from conformance.plugin.verdict_lines import as_line
from conformance.quickstart import verdict
from conformance.results.case import Case
from conformance.results.check_rows import Row
from conformance.results.folder import Run
from conformance.results.grid import reached_a_device
from conformance.results.wording.phrases import share
from conformance.results.wording.text import one_line, printable


class Report:
    """The result of `conformance.check`. It is true if it has passed, and shows as a table."""

    def __init__(self, run: Run, folder: Path) -> None:
        self._run = run
        self._folder = folder

    @property
    def passed(self) -> bool:
        """Whether something was measured, and no case is red."""
        return reached_a_device(self._run.cases) and not self._red

    @property
    def cases(self) -> list[Case]:
        """One for each check. Its attributes are the keys of a line of `cases.jsonl`."""
        return list(self._run.cases)

    @property
    def folder(self) -> Path:
        """The run folder, which holds the dashboard."""
        return self._folder

    def raise_for_failure(self) -> None:
        """Unless it has passed, raise an AssertionError that gives the causes."""
        __tracebackhide__ = True  # pytest then shows the line that called this
        if self.passed:
            return
        lines, diagnosed = [self._verdict], {case.check: facts for case, facts in self._faults}
        for case in self._red:
            lines.append(one_line(f"{case.check} ({case.cause or 'not run'}): {case.message}"))
            facts = diagnosed.get(case.check, {}).items()
            lines += [f"  {name}: {fact}" for name, fact in facts if name != "cause"]
        raise AssertionError("\n".join([*lines, *self._page_lines]))

    def __bool__(self) -> bool:
        """Or `assert conformance.check(model)` could never fail."""
        return self.passed

    def __repr__(self) -> str:
        lines = [as_line(row) for row in self._rows]
        for case, facts in self._faults:
            lines += ["", f"{case.check}: {case.message}"]
            lines += [f"  {name:<8}{fact}" for name, fact in facts.items()]
        return printable("\n".join([*lines, "", *self._page_lines, self._verdict]))

    def _repr_html_(self) -> str:
        page = Path(__file__).with_suffix(".html").read_text("utf-8")
        html = jinja2.Template(page, autoescape=True, undefined=jinja2.StrictUndefined).render(
            verdict=self._verdict,
            rows=self._rows,
            faults=self._faults,
            pages=self._page_lines,
            share=share,
        )
        return printable(html)

    @property
    def _rows(self) -> list[Row]:
        return [row for cell in verdict.cells_of(self._run) for row in verdict.rows_of(cell)]

    @property
    def _red(self) -> list[Case]:
        return [case for case in self._run.cases if case.verdict.is_red]

    @property
    def _faults(self) -> list[tuple[Case, dict[str, str]]]:
        faults = (case for cell in verdict.cells_of(self._run) for case in verdict.faults_of(cell))
        return [(case, verdict.diagnosis(self._run, case)) for case in faults]

    @property
    def _verdict(self) -> str:
        return verdict.verdict_of(self._run).plain

    @property
    def _page_lines(self) -> list[str]:
        lines = [f"Dashboard: {self._folder / 'dashboard' / 'index.html'}"]
        if self.passed and (statement := statement_file(self._run, self._folder)):
            lines.append(f"Conformance statement: {statement}")
        return lines
