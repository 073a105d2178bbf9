"""File names and anchors for names of any spelling. They are the same in every build."""

import hashlib
import json
import re

from conformance.results.case import CaseId

OURS = re.compile(r"[a-z0-9-]*-[0-9a-f]{10}\.(html|svg)")


def file_stem(*names: str) -> str:
    """The hash keeps apart the names that differ only in case, punctuation or script."""
    readable = re.sub(r"[^a-z0-9]+", "-", " ".join(names).lower())[:80].strip("-")
    return f"{readable or 'x'}-{hashlib.sha256(json.dumps(names).encode()).hexdigest()[:10]}"


def case_page(lab: str, case: CaseId) -> str:
    return f"cases/{file_stem(lab, case.target, case.model, case.dtype, case.check)}.html"
