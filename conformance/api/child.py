"""The process that `conformance.check` starts: the usual run, with the caller as its worker."""

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path

import pytest
import tomli_w

from conformance.api.arguments import PROMPTS_FILE, Arguments
from conformance.cli._launching import run_checks
from conformance.matrix.layers import MatrixError
from conformance.matrix.read import LIVE_VARIABLE, read_matrix
from conformance.matrix.stacks import LIVE
from conformance.matrix.variables import literal
from conformance.quickstart.one_model import name_from
from conformance.results.folder import holds_a_run
from conformance.supervisor.live import Caller
from conformance.worker.protocol.live import LiveFacts
from conformance.worker.protocol.records import Settings, from_plain

_MATRIX_FILE = "live.toml"
_HEADING = "# What conformance.check(model) ran. No command can run it again.\n"


class _Unusable(Exception):
    """The message is for the caller's ValueError."""


def main() -> int:
    """0 once the run has a verdict, whether it is green or red."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    os.environ[LIVE_VARIABLE] = "1"
    caller = Caller()
    given: Arguments = from_plain(Arguments, caller.receive())
    facts: LiveFacts = from_plain(LiveFacts, caller.receive())
    arguments = [f"--conformance-out={given.out}", "-qq", "--no-summary"]
    arguments.append(f"--conformance-invocation={given.invocation(facts).model_dump_json()}")
    try:
        with _written_matrix(given, facts) as matrix:
            status = run_checks(str(matrix), arguments, " ".join)
    except _Unusable as problem:
        caller.send({"problem": str(problem)})
        return pytest.ExitCode.USAGE_ERROR
    return 0 if status == pytest.ExitCode.TESTS_FAILED else status


@contextlib.contextmanager
def _written_matrix(given: Arguments, facts: LiveFacts) -> Iterator[Path]:
    """Unless a run comes of it, nothing is left behind. Raises _Unusable."""
    folder, written = given.folder, []
    texts = {PROMPTS_FILE: given.prompts, _MATRIX_FILE: _matrix(given, facts)}
    new_folders = [each for each in (folder, *folder.parents) if not os.path.exists(each)]
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for name in filter(texts.get, texts):
                with (folder / name).open("x", encoding="utf-8") as file:
                    written.append(folder / name)
                    file.write(texts[name])
        except OSError as error:
            raise _Unusable(
                f"{error.filename} cannot be made ({error.strerror}): pass another folder as out=."
            ) from None
        _validate(folder / _MATRIX_FILE)
        yield folder / _MATRIX_FILE
    finally:
        if not holds_a_run(folder):
            with contextlib.suppress(OSError):
                for path in written:
                    path.unlink()
                for path in new_folders:
                    path.rmdir()


def _matrix(given: Arguments, facts: LiveFacts) -> str:
    model: Settings = {
        "source": literal(facts.source),
        "revision": facts.revision and literal(facts.revision),
        "tokenizer": given.tokenizer and literal(given.tokenizer),
        "trust_remote_code": given.trust_remote_code or facts.trust_remote_code,
    }
    if facts.adapter:
        model["adapter"] = {"source": literal(facts.adapter), "merged": facts.is_merged}
        if facts.adapter_revision:
            model["adapter"]["revision"] = literal(facts.adapter_revision)
    target = {"device": facts.device, "stack": LIVE, "dtypes": [facts.dtype], "required": True}
    name = name_from(os.path.basename(facts.adapter or facts.source))
    matrix: Settings = {
        "models": {name: {key: value for key, value in model.items() if value}},
        "targets": {f"{LIVE}-{facts.device.partition(':')[0]}": target},
    }
    if given.checks is not None:
        matrix["checks"] = given.checks
    if files := [*map(literal, given.prompt_files), *[PROMPTS_FILE] * bool(given.prompts)]:
        matrix["prompts"] = files
    return _HEADING + tomli_w.dumps(matrix)


def _validate(file: Path) -> None:
    try:
        matrix = read_matrix(str(file), Path.cwd(), os.environ)
    except MatrixError as error:
        is_of_checks = error.key[:1] == ("checks",)
        raise _Unusable(f"checks=: {error.problem}" if is_of_checks else str(error)) from None
    (cell,) = matrix.cells.values()
    if not any(map(cell.has_case, matrix.document.checks)):
        raise _Unusable(
            f"checks=: none of them applies to a torch model in {cell.id.dtype}; name others."
        )
