"""How often a long job tells of its progress, where each report is a line of its own."""

import time

_SECONDS_BETWEEN_STEPS = 5.0


def is_due_a_step(last_line: float) -> bool:
    """`last_line` is when one was last written, by `time.monotonic`."""
    return time.monotonic() - last_line >= _SECONDS_BETWEEN_STEPS
