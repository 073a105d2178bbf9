"""How many of this host's cores may be used, and whether the user has set each worker's threads."""

import os
from collections.abc import Mapping

from conformance.matrix.layers import MatrixError

CORES = "CONFORMANCE_CORES"
FEW_CORES = 2  # with no more than these, nothing runs side by side unless `-n` asks for it
THREADS = "OMP_NUM_THREADS"


def cores_setting(variables: Mapping[str, str]) -> int | None:
    """Raises MatrixError."""
    if not (text := variables.get(CORES, "").strip()):
        return None
    if not (text.isdecimal() and 0 < int(text) <= 4096):
        raise MatrixError(CORES, (), f"{text!r} is not a number of cores; write it like 8.")
    return int(text)


def usable_cores() -> int:
    """Physical cores, as torch counts them, within the affinity and a container's quota."""
    if chosen := cores_setting(os.environ):
        return chosen
    if (logical := os.cpu_count() or 1) <= FEW_CORES:
        return logical  # fewer would change nothing, and counting them takes an import
    from loky import cpu_count

    return int(cpu_count(only_physical_cores=True))


def threads_setting(variables: Mapping[str, str]) -> int | None:
    """The threads that torch takes from these variables. MKL's wins, as it does in torch."""
    for name in ("MKL_NUM_THREADS", THREADS):
        outermost = variables.get(name, "").partition(",")[0].strip()
        if outermost.isdecimal() and int(outermost):
            return int(outermost)
    return None
