"""Judge where, and in which dtype, a model keeps its weights and computes."""

from dataclasses import dataclass

from conformance.oracle.trace import Finding

# Models keep norms, routers and decay rates in fp32 on purpose, and not all declare it. Each of
# those is far smaller than the model's matrices.
_SMALL_SHARE_OF_MEAN_SIZE = 0.1


@dataclass(frozen=True)
class Tensor:
    name: str
    device: str
    dtype: str
    size: int  # of the weight, or of the weights of the layer that gave this output
    kept_in_fp32: bool  # the model declares so


def judge_placement(
    device: str, dtype: str, weights: list[Tensor], outputs: list[Tensor]
) -> Finding:
    for what, tensors in (("weights", weights), ("layer outputs", outputs)):
        if not tensors:
            return Finding(f"No {what} were seen, so nothing shows where it ran.", cause="fallback")
        if away := [tensor for tensor in tensors if not _same_device(tensor.device, device)]:
            return _stray(away, tensors, what, f"on {away[0].device}, not on {device}")
        if strays := _in_another_dtype(tensors, dtype):
            return _stray(strays, tensors, what, f"in {strays[0].dtype}, not in {dtype}")
    return Finding()


def _same_device(found: str, declared: str) -> bool:
    kind, _, index = found.partition(":")
    declared_kind, _, declared_index = declared.partition(":")
    return kind == declared_kind and declared_index in ("", index or "0")


def _in_another_dtype(tensors: list[Tensor], dtype: str) -> list[Tensor]:
    small = _SMALL_SHARE_OF_MEAN_SIZE * sum(tensor.size for tensor in tensors) / len(tensors)
    return [
        tensor
        for tensor in tensors
        if tensor.dtype != dtype
        and not (tensor.dtype == "fp32" and (tensor.kept_in_fp32 or tensor.size < small))
    ]


def _stray(strays: list[Tensor], tensors: list[Tensor], what: str, where: str) -> Finding:
    problem = f"{len(strays)} of {len(tensors)} {what} are {where}, first {strays[0].name}."
    return Finding(problem, cause="fallback")
