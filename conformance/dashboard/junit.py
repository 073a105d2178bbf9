"""Put a run's cases into the JUnit file that pytest wrote.

pytest names a test by where and how it was run, writes an interrupted one as if it had passed,
and leaves out those that never began.
"""

import re
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from conformance.dashboard.summaries import facts, headline, remarks
from conformance.results.case import Case, Verdict
from conformance.results.folder import Run
from conformance.results.text import printable

REPLACED = "conformance_case"  # the property that marks pytest's own record of a case

_TAGS = {
    Verdict.FAIL: "failure",
    Verdict.ERROR: "error",
    Verdict.NOT_RUN: "error",
    Verdict.SKIP: "skipped",
    Verdict.KNOWN: "skipped",
}
_NOT_XML = re.compile("[\ufffe\uffff]")


def rewrite_junit(file: Path, run: Run, prefix: str | None) -> None:
    """Tests that are not cases stay as they are."""
    root = ElementTree.parse(file).getroot()
    (suite,) = root.iter("testsuite")
    suite[:] = [child for child in suite if not _is_replaced(child)]
    suite.extend(_testcase(case, run.header.lab, prefix) for case in run.cases)
    suite.set("tests", str(len(suite.findall("testcase"))))
    for total, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(total, str(len(suite.findall(f"testcase/{tag}"))))
    text = ElementTree.tostring(root, encoding="unicode")
    file.write_text(
        '<?xml version="1.0" encoding="utf-8"?>' + _NOT_XML.sub("\ufffd", printable(text)),
        encoding="utf-8",
    )


def _is_replaced(element: Element) -> bool:
    is_marked = element.find(f"properties/property[@name='{REPLACED}']") is not None
    return element.tag == "testcase" and (is_marked or "name" not in element.attrib)


def _testcase(case: Case, lab: str, prefix: str | None) -> Element:
    testcase = Element(
        "testcase",
        classname=f"{prefix}.{case.target}" if prefix else case.target,
        name=f"{case.check}[{case.cell}]",
        time=f"{case.seconds:.3f}",
    )
    properties = SubElement(testcase, "properties")
    identity = {"lab": lab, **case.cell._asdict(), "check": case.check}
    for name, value in (identity | facts(case)).items():
        SubElement(properties, "property", name=name, value=value)
    if tag := _TAGS.get(case.verdict):
        kind = case.cause if case.cause and case.verdict.is_red else case.verdict.value
        outcome = SubElement(testcase, tag, message=headline(case), type=kind)
        outcome.text = "\n\n".join(filter(None, [headline(case), remarks(case), case.log]))
    return testcase
