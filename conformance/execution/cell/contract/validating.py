"""Find out whether a lab's schema can validate a value in a bounded time.

A pattern can backtrack for ever, and references can multiply or loop. Only a process can be stopped
in the middle of that, so the validation is tried in one before a judge repeats it.
"""

import json
import re
import subprocess
import sys
from typing import Any

from conformance.oracle.contract.validation import best_error

SECONDS = 10
CANNOT_VALIDATE = (
    f"jsonschema cannot apply the schema, or needs more than {SECONDS} seconds (see to its "
    "`pattern` and `$ref`)"
)
_MAY_BE_SLOW = re.compile(r'"(pattern|patternProperties|\$\w*[rR]ef|unevaluated\w+)":')
_DEEPEST_CALL = 700  # the judge begins deeper in its stack than this program does


def can_validate(schema: Any, value: Any) -> bool:
    if not _MAY_BE_SLOW.search(json.dumps(schema)):
        return True
    command, given = [sys.executable, "-m", __name__], json.dumps([schema, value]).encode()
    try:
        subprocess.run(command, input=given, capture_output=True, timeout=SECONDS, check=True)
    except subprocess.SubprocessError:
        return False
    return True


if __name__ == "__main__":
    sys.setrecursionlimit(_DEEPEST_CALL)
    best_error(*json.load(sys.stdin))
