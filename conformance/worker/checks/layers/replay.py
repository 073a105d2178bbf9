"""Run the reference's modules, and then a control's, on the inputs that a device recorded.

Each tensor is compared and then replaced by the device's own, so every module starts from what the
device's did, and an error is seen only where it arises.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

import torch

from ...model.loaded import LoadedModel
from ...protocol.decoding import ForcedPath
from ...protocol.handlers import handles_with_model
from ...protocol.watching import ErrorSums, Recording, ReplayActivations, Replayed, TensorErrors
from ...reference.approximations import approximating
from ...reference.loose_kernels import LooseKernels
from ...reference.quantisation.simulate_quantisation import rounding_activations
from ...runtime.spool import spool_file
from ..error_sums import as_real, differences, error_sums, row_means, weights_for
from .hooks import ModuleWatcher
from .recording import TensorReader, TensorWriter

_TRUTHS = Path("truths.bin")  # the reference's own tensors, kept for the control
_INDEX_BYTES = 8  # at that file's head
_TIE_OF_EPSILON, _LEAST_TIE = 8, 1e-4  # as a share of a router's largest score
_LARGEST = torch.finfo(torch.float32).max


class _Replayer(ModuleWatcher):
    """The part that the reference and the control share."""

    def __init__(
        self, loaded: LoadedModel, paths: list[ForcedPath], device: TensorReader, epsilon: float
    ) -> None:
        super().__init__(loaded, paths)
        self.sums: dict[tuple[str, str, str], ErrorSums] = {}  # in order of execution
        self.modules: set[str] = set()
        self._device = device
        self._phase = "prefill"
        self._tie = max(_LEAST_TIE, _TIE_OF_EPSILON * epsilon)
        lengths = [len(path.prompt) for path in paths]
        self._shortest = min(lengths)
        self._padded = (len(paths), self.width) if len(set(lengths)) > 1 else None
        self._unsettled: list[tuple[str, str, torch.Size, ErrorSums]] = []

    def sides(self, site: str, own: torch.Tensor, recorded: torch.Tensor) -> list[torch.Tensor]:
        """The tensor to judge and its truth; empty if there is no truth."""
        raise NotImplementedError

    def begin_pass(self) -> None:
        for owner, site, _, sums in self._unsettled:
            key = owner, self._phase, site
            self.sums[key] = self.sums.get(key, ErrorSums()).pooled(sums)
        self._unsettled = []
        self._phase = "decode" if self.step else "prefill"

    def visit(self, site: str, owner: str, tensor: torch.Tensor) -> torch.Tensor:
        self.modules.add(owner)
        recorded = self._device.get(self.step, site, tensor.shape, self.columns)
        is_number = as_real(tensor).is_floating_point()
        if recorded is None or as_real(recorded).is_floating_point() != is_number:
            return tensor
        if is_number and _is_a_mask(tensor):
            return tensor
        if not is_number and not recorded.long().equal(tensor.long()):
            self._forgive_unseen_routing(owner, tensor.shape)
        is_judged = (
            is_number or site.endswith("position_ids") or self._is_routed(owner, site, tensor)
        )
        if is_judged and (sides := self.sides(site, tensor, recorded)):
            self._unsettled.append((owner, site, tensor.shape, self._errors(*sides)))
        replaced = recorded.to(tensor.dtype)
        return tensor if replaced.equal(tensor) else replaced

    def choose(
        self, site: str, owner: str, scores: torch.Tensor, chosen: torch.Tensor
    ) -> torch.Tensor | None:
        """Take the device's experts. They are wrong only if no rounding could have chosen them."""
        theirs = self._device.get(self.step, site, chosen.shape, self.columns)
        if theirs is None:
            return None
        theirs, scores = theirs.long().clamp(0, scores.shape[1] - 1), scores.double()
        lead = scores.gather(1, theirs).amin(1) - scores.scatter(1, theirs, -torch.inf).amax(1)
        sizes = scores.masked_fill(scores.abs() > 3e4, 0).abs().amax(1)
        wrong = int((lead < -self._tie * sizes).sum())
        self._unsettled.append((owner, site, chosen.shape, ErrorSums(len(lead), inexact=wrong)))
        return theirs

    def _is_routed(self, owner: str, site: str, tensor: torch.Tensor) -> bool:
        """Whether these are the experts that the module hands on, after a choice that was held."""
        return " out" in site and any(
            (by, shape) == (owner, tensor.shape) and " choice " in earlier
            for by, earlier, shape, _ in self._unsettled[-8:]
        )

    def _forgive_unseen_routing(self, owner: str, shape: torch.Size) -> None:
        """A fused router may break a near-tie its own way, and its experts' weights then differ."""
        recent = self._unsettled[-8:]
        if not any(by == owner and " choice " in site for by, site, _, _ in recent):
            self._unsettled[-8:] = [each for each in recent if (each[0], each[2]) != (owner, shape)]

    def _errors(self, found: torch.Tensor, truth: torch.Tensor) -> ErrorSums:
        if self._padded and tuple(truth.shape[:2]) == self._padded:  # padding holds anything
            found, truth = found[:, -self._shortest :], truth[:, -self._shortest :]
        if truth.is_complex():
            found, truth = as_real(found).flatten(-2), as_real(truth).flatten(-2)
        if not truth.is_floating_point():
            return ErrorSums(truth.numel(), inexact=int((found != truth).sum()))
        if found.to(truth.dtype).equal(truth):
            return ErrorSums(truth.numel())
        seen = differences(found, truth, _LARGEST)
        squares = seen.truth.square()
        squares = squares + 0.01 * row_means(squares).median()  # a row near zero is no yardstick
        weights = weights_for(squares)
        rows = row_means(weights * seen.errors.square()) / row_means(weights * squares)
        if not squares.any():  # the truth is all zeros, or nothing is finite
            wrong = int(seen.errors.count_nonzero())
            return ErrorSums(truth.numel(), inexact=wrong, non_finite=seen.non_finite)
        return error_sums(seen, weights)._replace(worst=float(rows.nan_to_num(0).max().sqrt()))


def _is_a_mask(tensor: torch.Tensor) -> bool:
    """One that was passed by position. Its lowest number varies with the dtype."""
    return not tensor.is_complex() and bool(tensor.min() <= torch.finfo(tensor.dtype).min / 2)


class _Reference(_Replayer):
    """Measures the device's tensors, and keeps its own."""

    truths: TensorWriter

    def begin_pass(self) -> None:
        super().begin_pass()
        self.truths.begin_pass(self.step, self.columns)

    def sides(self, site: str, own: torch.Tensor, recorded: torch.Tensor) -> list[torch.Tensor]:
        self.truths.add(site, own)
        return [recorded, own]


class _Control(_Replayer):
    """Measures its own tensors."""

    truths: TensorReader

    def sides(self, site: str, own: torch.Tensor, recorded: torch.Tensor) -> list[torch.Tensor]:
        truth = self.truths.get(self.step, site, own.shape, self.columns)
        return [] if truth is None else [own, truth]


@handles_with_model(ReplayActivations)
def replay_activations(
    loaded: LoadedModel,
    paths: list[ForcedPath],
    recording: Recording,
    epsilon: float,
    is_control: bool = False,
    kv_cache: str | None = None,
) -> Replayed:
    with contextlib.ExitStack() as entered:
        spool = entered.enter_context(spool_file().open("rb"))
        truths = entered.enter_context(_TRUTHS.open("rb" if is_control else "wb"))
        if is_control:
            entered.enter_context(rounding_activations(loaded, kv_cache))
            entered.enter_context(approximating(loaded))
            entered.enter_context(LooseKernels())
        device = TensorReader(spool, recording.index)
        replayer = (_Control if is_control else _Reference)(loaded, paths, device, epsilon)
        if isinstance(replayer, _Control):
            index = int.from_bytes(truths.read(_INDEX_BYTES), "little")
            replayer.truths = TensorReader(truths, index)
        else:
            truths.seek(_INDEX_BYTES)
            replayer.truths = TensorWriter(truths)
        replayer.watch()
        replayer.begin_pass()
        if isinstance(replayer, _Reference):
            index = replayer.truths.finish().index
            truths.seek(0)
            truths.write(index.to_bytes(_INDEX_BYTES, "little"))
    errors = [TensorErrors(*key, sums) for key, sums in replayer.sums.items()]
    return Replayed(errors, len(replayer.modules))
