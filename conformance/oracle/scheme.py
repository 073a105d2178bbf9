"""Judge a quantised cell's scheme and weights."""

from conformance.oracle.trace import Finding, Judged
from conformance.worker.protocol.artifacts import Difference, Distances, ServedFile
from conformance.worker.protocol.dtypes import FLOAT_DTYPES
from conformance.worker.protocol.quantisation import Scheme, WantedScheme
from conformance.worker.protocol.verdicts import Blame, Cause

# The limit on a row's quantisation error, as a multiple of the error of rounding to nearest.
# docs/quantisation.md has the measured figures.
WEIGHT_FACTOR = 2.0
_MOST_MOVED = 0.5  # of a matrix's own size; one that is zero, doubled or unrelated is off by 1


def why_not_as_declared(
    scheme: Scheme | None, dtype: str, wanted: WantedScheme | None
) -> str | None:
    if dtype in FLOAT_DTYPES:
        problem = f"The weights are {scheme}, not {dtype}: use the dtype `native`."
        return problem if scheme else None
    if scheme is None:
        return f"No matrix is quantised, although the dtype is {dtype}."
    due = f"int{wanted['bits']}" if wanted else dtype
    if dtype != "native" and not scheme.format.startswith(due):
        if types := " and ".join(scheme.stored_as or ()):
            return f"The file holds {scheme.format} ({types}), not {due}: use the dtype `native`."
        return f"The weights are {scheme}, not {due}."
    found = {
        **vars(scheme),
        "activations": scheme.activations.format if scheme.activations else "none",
        "kv_cache": scheme.kv_cache or scheme.compute,
    }
    for key, value in (wanted or {}).items():
        if found.get(key, value) != value:
            return f"The weights are {scheme}, although {dtype} sets `{key}` to {value}."
    return None


def differing(each: Difference) -> str:
    return (
        f"In the file, {each.key} is {each.found}; in the checkpoint's config, {each.setting} is "
        f"{each.due}."
    )


def judge_settings(name: str, file: ServedFile) -> Finding:
    """A served file's metadata must say what the checkpoint's config says."""
    judged, problem = Judged(name, file.settings, file.settings, "setting"), None
    if file.differences:
        sentences = " ".join(map(differing, file.differences))
        problem = f"The settings of {name} are not the checkpoint's. {sentences}"
    return Finding(problem, blame=Blame.MODEL, judged=judged)


def is_plainly_rounded(distances: Distances) -> bool:
    """Whether rounding alone explains every row."""
    ratios = distances.ratios.values()
    return not distances.is_rescaled and all(ratio <= WEIGHT_FACTOR for ratio in ratios)


def perhaps_moved(distances: Distances) -> list[str]:
    """The matrices, farthest first, with rows past the limit that GPTQ too may have put there."""
    ratios, shares = distances.ratios, distances.shares
    far = (name for name in shares if ratios[name] > WEIGHT_FACTOR and shares[name] < _MOST_MOVED)
    return sorted(far, key=ratios.__getitem__, reverse=True)


def decisive_ratios(distances: Distances) -> dict[str, float]:
    moved = set(perhaps_moved(distances))
    return {name: ratio for name, ratio in distances.ratios.items() if name not in moved}


def judge_weights(ratios: dict[str, float], file: str | None = None) -> Finding:
    """`file` is the name of the file that the weights were read from, if not from the device."""
    blame = Blame.MODEL if file else None
    judged = Judged("the quantised model", len(ratios), len(ratios), "weight")
    if not ratios:
        return Finding(judged=judged)
    for name, ratio in ratios.items():
        if not ratio < float("inf"):
            return Finding(
                f"The weights of {name} hold NaN or infinity.", cause=Cause.NON_FINITE, blame=blame
            )
    name = max(ratios, key=ratios.__getitem__)
    count = sum(ratio > WEIGHT_FACTOR for ratio in ratios.values())
    what = f"tensors of {file}" if file else "quantised matrices"
    problem = (
        f"{count} of {len(ratios)} {what} are too far from the checkpoint's weights. "
        f"In {name}, quantisation moved a row {ratios[name]:,.1f} times as far as rounding to "
        "nearest would."
    )
    if file:
        problem += " The file is damaged, or was made from another checkpoint than the reference's."
    used = ratios[name] / WEIGHT_FACTOR
    return Finding(problem if count else None, used, blame=blame or Blame.STACK, judged=judged)
