"""Judge where, and in which dtype, a model keeps its weights and computes."""

from dataclasses import dataclass

from conformance.oracle.trace import Finding


@dataclass(frozen=True)
class Tensor:
    name: str
    device: str
    dtype: str
    size: int
    kept_in_fp32: bool  # the model declares so
    loaded_in_fp32: bool  # the model's own code left it so


def judge_placement(
    device: str, dtype: str, weights: list[Tensor], outputs: list[Tensor]
) -> Finding:
    for what, tensors, may_be_fp32 in (
        ("weights", weights, _fp32_by_design(weights)),
        ("layer outputs", outputs, _few_in_fp32(outputs)),
    ):
        if not tensors:
            return Finding(f"No {what} were seen, so nothing shows where it ran.", cause="fallback")
        if away := [tensor for tensor in tensors if not _same_device(tensor.device, device)]:
            return _stray(away, tensors, what, f"on {away[0].device}, not on {device}")
        others = [tensor for tensor in tensors if tensor.dtype != dtype]
        if strays := [t for t in others if not (t.dtype == "fp32" and t in may_be_fp32)]:
            return _stray(strays, tensors, what, f"in {strays[0].dtype}, not in {dtype}")
    return Finding()


def _same_device(found: str, declared: str) -> bool:
    kind, _, index = found.partition(":")
    declared_kind, _, declared_index = declared.partition(":")
    return kind == declared_kind and declared_index in ("", index or "0")


def _fp32_by_design(weights: list[Tensor]) -> set[Tensor]:
    """Models keep norms, routers and decay rates in fp32 on purpose, and not all declare it.

    Those are small; a model that loads its matrices so has ignored the dtype.
    """
    mean_size = sum(weight.size for weight in weights) / max(1, len(weights))
    return {w for w in weights if w.kept_in_fp32 or (w.loaded_in_fp32 and w.size < mean_size)}


def _few_in_fp32(outputs: list[Tensor]) -> set[Tensor]:
    """Model code widens what its routers and its head return; a fallback widens most layers."""
    wide = {output for output in outputs if output.dtype == "fp32"}
    return wide if len(wide) < len(outputs) / 2 else set()


def _stray(strays: list[Tensor], tensors: list[Tensor], what: str, where: str) -> Finding:
    problem = f"{len(strays)} of {len(tensors)} {what} are {where}, first {strays[0].name}."
    return Finding(problem, cause="fallback")
