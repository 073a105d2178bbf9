"""When each of a cell's references is computed: before its model loads, or just before a check."""

from enum import Enum, auto
from functools import cached_property

from conformance.matrix.cells import CellPlan
from conformance.references.questions import first_kinds
from conformance.references.service import ReferenceService


class _Pace(Enum):
    AHEAD = auto()  # all before the model loads
    TWO_STAGES = auto()  # those of the first verdicts, then all the others
    IN_TURN = auto()  # each when its check asks for it


class ReferenceSchedule:
    """Cheap verdicts do not wait for costly references, unless a card or the memory would pay."""

    def __init__(self, plan: CellPlan, kinds: list[str], service: ReferenceService) -> None:
        self.kinds = kinds  # of all the cell's checks, in their order
        self.is_watched = False  # a person waits, so an early verdict is worth a second load
        self._plan = plan
        self._service = service

    @property
    def before_loading(self) -> list[str]:
        """The first ones too, so that up to the first verdict only one model is in memory."""
        if self._pace is _Pace.AHEAD:
            return self.kinds
        # A server has its model already, and a quantised cell's references follow from its own.
        has_no_use = self._plan.is_quantised or not self._plan.target.declaration.runs_the_model
        return [] if has_no_use and self._pace is _Pace.IN_TURN else self.first

    @property
    def first(self) -> list[str]:
        """Those that are computed as soon as the baseline is known."""
        return self.kinds if self._pace is _Pace.AHEAD else first_kinds(self.kinds)

    def along_with(self, kind: str, loads_slowly: bool = False) -> list[str]:
        """This kind, and the others to compute while the reference's model is loaded for it."""
        if self._pace is _Pace.IN_TURN and not loads_slowly:
            return [kind]
        return list(dict.fromkeys([kind, *(self.first if kind in self.first else self.kinds)]))

    @cached_property
    def _pace(self) -> _Pace:
        plan, target = self._plan, self._plan.target
        # A launcher may be a scheduler's, in whose queue each stage would wait again.
        if self._service.only_stored or target.launcher or plan.reference.launcher:
            return _Pace.AHEAD
        if target.kind != "cpu" and target.declaration.runs_the_model:
            # A quantised cell gives its card back once already, after its weights are read.
            return _Pace.TWO_STAGES if self.is_watched and not plan.is_quantised else _Pace.AHEAD
        # The target's model takes at most what the reference's takes. A server's is loaded already.
        copies = 2 if target.declaration.runs_the_model else 1
        return _Pace.IN_TURN if self._service.computer.fits_whole(plan, copies) else _Pace.AHEAD
