"""The memory, disk and time that a matrix's references will take."""

from collections.abc import Iterator

from conformance.catalogue import CHECKS, Cost
from conformance.doctor.models import ModelSurvey, SizedModel
from conformance.matrix.cells import CellPlan
from conformance.references.division import Job, has_local_references, useful_processes
from conformance.references.memory_budget import INTERPRETER_BYTES, MemoryNeed
from conformance.references.questions import CONTINUATIONS, STEPS
from conformance.references.store import cache_folder
from conformance.references.upkeep import contents, free_cache_bytes
from conformance.results.wording.phrases import some_of
from conformance.supervisor.errors import WorkerRefused
from conformance.worker.protocol.frames import in_words

# Paid once, however many checks use them.
_CONTINUATIONS_COST = Cost(tokens=870, passes=2 * STEPS + 4)
_SECONDS_OF_A_MINIATURE = 2.0


class Estimates:
    """The doctor's lines on resources, and what stands in a run's way."""

    def __init__(self, cells: list[CellPlan], checks: list[str], survey: ModelSurvey) -> None:
        self.obstacles: list[str] = []
        self._cells, self._checks, self._survey = cells, checks, survey
        self._known = {name: each for name, each in survey.sized.items() if each.size.parameters}
        self._streamed: list[str] = []

    def lines(self) -> Iterator[str]:
        if absent := sorted(n for n, each in self._survey.sized.items() if not each.is_here):
            yield f"  download {', '.join(absent)}, on the first run"
        yield from self._memory()
        yield from self._disk()
        if self._cells:
            yield self._time()

    def _memory(self) -> Iterator[str]:
        for name, model in self._known.items():
            need, limit = MemoryNeed.of(model.size, model.cell), model.cell.memory_limit
            try:
                if need.streamed_in(model.host.memory, limit):
                    self._streamed.append(name)
            except WorkerRefused as refusal:
                self.obstacles.append(f"model {name}")
                yield f"  MEMORY   {name}: {refusal}"
        if self._known:
            name = max(self._known, key=lambda name: self._known[name].size.parameters)
            model = self._known[name]
            need = MemoryNeed.of(model.size, model.cell)
            whole, streamed = (_gigabytes(each + INTERPRETER_BYTES) for each in need)
            yield (
                f"  memory   the largest reference, {name}, needs {whole} whole or {streamed} "
                f"streamed; its host has {_gigabytes(model.host.memory)} free"
            )
        elif not self._survey.sized and not self._survey.problems:
            yield "  memory   under 1.1 GB for a reference, as all models are miniatures"
        if self._streamed:
            yield f"  streamed {some_of(self._streamed, 8)}, from disk"
        if unsized := sorted(set(self._survey.sized) - set(self._known)):
            yield f"  memory   not known for {', '.join(unsized)}"

    def _disk(self) -> Iterator[str]:
        models = self._known.values()
        downloads = [each for each in models if not each.is_here]
        written = [m.size.file_bytes for m in models if m.cell.model.is_wide or m.cell.model.layers]
        held = sum(each.size for each in contents(cache_folder()) if each.path.is_dir())
        for what, needed, free, variable in (
            (
                "downloads",
                sum(each.size.file_bytes for each in downloads),
                min((each.host.hub_disk for each in downloads), default=0),
                "HF_HOME",
            ),
            (
                "wide miniatures and first layers",
                sum(written),
                free_cache_bytes(),
                "CONFORMANCE_CACHE",
            ),
        ):
            if needed:
                yield f"  disk     {_gigabytes(needed)} for {what}; {_gigabytes(free)} is free"
            # The cache may hold these models already.
            if needed > free + (held if variable == "CONFORMANCE_CACHE" else 0):
                self.obstacles.append(f"disk for {what}")
                yield f"  next     Make room, or point {variable} at a larger disk."

    def _time(self) -> str:
        by_model: dict[str, list[CellPlan]] = {}
        for cell in self._cells:
            by_model.setdefault(cell.id.model, []).append(cell)
        # A real model is timed with all cores, so only miniatures gain from running side by side.
        small = [cells for name, cells in by_model.items() if name not in self._known]
        jobs = [Job(cells[0], len(cells) * len(self._checks)) for cells in small]
        at_once = useful_processes([job for job in jobs if has_local_references(job.cell)])
        dtypes = sum(len({cell.id.dtype for cell in cells}) for cells in small)
        seconds = _SECONDS_OF_A_MINIATURE * dtypes / at_once + sum(
            self._seconds(self._known[name], cells)
            for name, cells in by_model.items()
            if name in self._known
        )
        return (
            f"  time     about {in_words(seconds)} for the references if none is stored, plus "
            "the time that the device takes"
        )

    def _seconds(self, model: SizedModel, cells: list[CellPlan]) -> float:
        checks = [
            CHECKS[check]
            for check in self._checks
            if check in CHECKS
            if any(cell.has_case(check) and not cell.why_excluded(check) for cell in cells)
        ]
        cell = model.cell
        work = [check.cost(cell.lengths) for check in checks if check.cost]
        if any(check.reference in CONTINUATIONS for check in checks):
            work.append(_CONTINUATIONS_COST)
        work += [Cost(len(each.text or "") // 2 + 3 * STEPS, STEPS) for each in cell.prompts]
        tokens, passes = sum(each.tokens for each in work), sum(each.passes for each in work)
        if cell.id.model in self._streamed:  # the prompts share their passes
            passes = min(passes, 2 * STEPS * (1 + len(cell.prompts) // 16))
        controls = len({each.id.dtype for each in cells} - {"fp32"})
        arithmetic = 2 * tokens * (1 + controls / 2) / model.host.operations_per_second
        return model.size.parameters * (arithmetic + 4 * passes / model.host.bytes_per_second)


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
