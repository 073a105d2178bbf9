"""Hold a failure to the `[[known]]` entries of its cell."""

from fnmatch import fnmatchcase

from conformance.matrix.schema import Known
from conformance.results.case import Case, Verdict


def held_to_known(case: Case, entries: list[Known]) -> Case:
    for entry in entries:
        listed = fnmatchcase(case.check, entry.check) and case.cause == entry.cause
        if listed and case.verdict is Verdict.FAIL:
            return case.model_copy(update={"verdict": Verdict.KNOWN})
    return case
