"""Compare a cell's modules with the reference's, one by one and on the device's own inputs."""

from typing import NamedTuple

from conformance.execution.cell import fp32
from conformance.execution.cell.cell import Cell, no_reference
from conformance.execution.inside.watching import require_watched
from conformance.oracle.modules import (
    are_within_limits,
    judge_modules,
    too_noisy,
    visible_module_gain,
)
from conformance.references import baselines
from conformance.references.baselines import Baseline
from conformance.results.inner_errors import ModuleError
from conformance.results.visible_faults import VisibleFault
from conformance.results.wording.phrases import some_of
from conformance.supervisor.errors import WorkerError
from conformance.worker.protocol.decoding import ForcedPath
from conformance.worker.protocol.dtypes import DTYPES
from conformance.worker.protocol.watching import (
    RecordActivations,
    ReplayActivations,
    Replays,
    WatchEffect,
)


class ComparedModules(NamedTuple):
    """The modules that the device and the reference have in common."""

    suspects: list[ModuleError]
    modules: int  # how many the reference ran
    effect: WatchEffect
    is_tf32: bool  # some are over their limits, and the device's TF32 explains that
    visible_faults: tuple[VisibleFault, ...]


def why_hidden(cell: Cell) -> str | None:
    if not cell.load().shows_layers:
        return "the stack runs a graph or fused kernels, and shows no layers"
    if cell.plan.target.cards > 1:
        return "each card holds only a part of a layer"
    return None


def compare_modules(cell: Cell, paths: list[ForcedPath], private: bool = False) -> ComparedModules:
    """Decode the paths as one batch. Raises an Outcome."""
    cell.require_placement()
    in_turn = [usual := cell.references.baseline]
    if usual.control is None:  # fp32's controls are computed only if a module is over the floor
        in_turn.append(baselines.with_other_kernels(usual))
        in_turn += [baselines.in_tf32(usual)] if fp32.uses_tf32(cell) else []
    recorded = cell.ask(RecordActivations(paths), private)
    require_watched(cell, recorded.effect)
    scheme = cell.references.scheme
    epsilon = DTYPES[scheme.compute if scheme else cell.id.dtype].epsilon

    def judged(baseline: Baseline, replays: Replays) -> list[ModuleError]:
        return judge_modules(replays, epsilon, baseline.is_fp32_control)

    def is_enough(baseline: Baseline, replays: Replays) -> bool:
        return are_within_limits(judged(baseline, replays))

    request = ReplayActivations(paths, recorded.recording, epsilon)
    try:
        tried = list(
            zip(in_turn, cell.references.replayed(request, in_turn, is_enough), strict=False)
        )
    except WorkerError as error:
        error.is_private |= private
        raise no_reference(error) from None
    is_tf32 = len(tried) == 3 and is_enough(*tried[2])
    baseline, replays = tried[:2][-1]  # TF32 is not declared, so its control sets no limit
    if not baseline.is_fp32_control and (noisy := too_noisy(replays)):
        cell.leaves_gap(
            f"In {some_of(noisy)}, rounding alone moves the output so far that a fault could be "
            "missed."
        )
    suspects = judged(baseline, replays)
    visible = visible_module_gain(replays, epsilon, baseline.is_fp32_control)
    return ComparedModules(suspects, replays.device.modules, recorded.effect, is_tf32, visible)
