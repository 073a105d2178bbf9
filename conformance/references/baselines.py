"""What a cell is measured against: the model that gives its truth, and the one for its control."""

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from conformance.matrix.cells import CellPlan
from conformance.references.digests import digest_of
from conformance.worker.protocol.arithmetic import UseOtherKernels
from conformance.worker.protocol.artifacts import RoundInputsAsGgml
from conformance.worker.protocol.dtypes import Approximation
from conformance.worker.protocol.frames import Request
from conformance.worker.protocol.quantisation import (
    FixInputScales,
    InputScale,
    RoundInputs,
    RoundWeights,
    Scheme,
)
from conformance.worker.protocol.truth import Approximate


class Artifact(NamedTuple):
    """A served file or folder, and the digest of its contents."""

    path: str
    digest: str


@dataclass(frozen=True)
class ModelVariant:
    """The checkpoint in a dtype, perhaps with other weights."""

    dtype: str
    weights: Any = None  # identifies `changes` and `matrices` in the store's keys
    changes: tuple[Request[None], ...] = field(default=(), compare=False)  # sent after loading
    matrices: tuple[Path, ...] = field(default=(), compare=False)  # imported before `changes`
    artifact: Artifact | None = field(default=None, compare=False)  # its float copy is loaded

    def changed(self, change: Request[None], name: Any) -> "ModelVariant":
        """This variant with one more change, which `name` identifies in the store's keys."""
        return replace(self, weights=[self.weights, name], changes=(*self.changes, change))


@dataclass(frozen=True)
class Baseline:
    """The model variants that give a cell's truth and its control."""

    truth: ModelVariant
    control: ModelVariant | None
    kv_cache: str | None = None
    is_coarse: bool = False
    is_fp32_control: bool = False


CHECKPOINT = ModelVariant("fp32")
_AFFECTED_DTYPES = {
    Approximation.TF32: ("fp32",),
    Approximation.REDUCTIONS: ("bf16", "fp16"),
    Approximation.DENORMALS: ("fp16",),  # in other dtypes they are too small to matter
}


def plain(cell: CellPlan) -> Baseline:
    """The checkpoint as it is. A quantised cell gets no control, as its scheme is not yet known."""
    if cell.is_quantised:
        return Baseline(CHECKPOINT, None)
    kv_cache = cell.target.quantized_cache
    control = None if cell.id.dtype == "fp32" and not kv_cache else ModelVariant(cell.id.dtype)
    return approximating(Baseline(CHECKPOINT, control, kv_cache), cell.approximations)


def approximating(baseline: Baseline, declared: list[Approximation]) -> Baseline:
    """With a control that makes those of the declared approximations that affect its dtype."""
    control = baseline.control or baseline.truth
    relevant = [each for each in declared if control.dtype in _AFFECTED_DTYPES[each]]
    if not relevant:
        return baseline
    names = [each.value for each in relevant]
    return replace(baseline, control=control.changed(Approximate(relevant), names))


def with_input_scales(baseline: Baseline, scales: dict[str, InputScale]) -> Baseline:
    """With a control that rounds its layers' inputs by the checkpoint's static scales."""
    if not (scales and (control := baseline.control)):
        return baseline
    return replace(baseline, control=control.changed(FixInputScales(scales), digest_of(scales)))


def in_tf32(baseline: Baseline) -> Baseline:
    """For a cell that computes in plain fp32: as if its target declared TF32."""
    return approximating(baseline, [Approximation.TF32])


def with_other_kernels(baseline: Baseline) -> Baseline:
    """For a cell that computes in plain fp32: with a control of fp32's own rounding."""
    control = baseline.truth.changed(UseOtherKernels(), "other kernels")
    return replace(baseline, control=control, is_fp32_control=True)


def coarse(scheme: Scheme) -> Baseline:
    """The float truth, and a control that is rounded to nearest in the cell's scheme."""
    settings = asdict(scheme)
    del settings["matrices"], settings["readable"], settings["stored_as"]
    control = ModelVariant(scheme.compute, settings, (RoundWeights(scheme),))
    return Baseline(CHECKPOINT, control, scheme.kv_cache, is_coarse=True)


def from_float_copy(scheme: Scheme, was_misread: bool = False) -> Baseline:
    """The checkpoint holds the rounded weights, so the control adds only the cell's arithmetic."""
    if not scheme.activations:
        is_exact = scheme.compute == "fp32" and not scheme.kv_cache
        control = None if is_exact else ModelVariant(scheme.compute)
    else:
        how = ["inputs", scheme.activations, scheme.head]
        control = ModelVariant(scheme.compute, how, (RoundInputs(scheme),))
    truth = ModelVariant("fp32", "read again") if was_misread else CHECKPOINT
    return Baseline(truth, control, scheme.kv_cache)


def of_artifact(artifact: Artifact) -> ModelVariant:
    return ModelVariant("fp32", ["artifact", artifact.digest], artifact=artifact)


def from_artifact(scheme: Scheme, artifact: Artifact) -> Baseline:
    """With the served file's own weights. The control adds only the server's arithmetic."""
    truth = of_artifact(artifact)
    control = replace(truth, dtype=scheme.compute)
    if scheme.activations and scheme.stored_as:
        control = control.changed(RoundInputsAsGgml(artifact.path), "inputs as ggml")
    elif scheme.activations:
        control = control.changed(RoundInputs(scheme), ["inputs", scheme.activations])
    is_exact = control == truth and not scheme.kv_cache
    return Baseline(truth, None if is_exact else control, scheme.kv_cache)


def with_ggml_cache(baseline: Baseline) -> Baseline:
    """For an fp32 file, whose keys and values ggml still keeps in fp16."""
    control = baseline.control or baseline.truth
    return replace(baseline, control=control, kv_cache=baseline.kv_cache or "fp16")


def from_own_weights(scheme: Scheme, digest: str, matrices: tuple[Path, ...]) -> Baseline:
    """With the target's dequantised matrices, whose files are read only to compute a reference."""
    truth = ModelVariant("fp32", digest, matrices=matrices)
    is_exact = scheme.compute == "fp32" and not scheme.activations and not scheme.kv_cache
    control = None if is_exact else replace(truth, dtype=scheme.compute)
    return Baseline(truth, control, scheme.kv_cache)
