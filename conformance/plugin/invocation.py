"""The command that repeats this run, for its record."""

import json
import os

import pytest

from conformance import shipped
from conformance.catalogue import CHECKS_FOLDER
from conformance.matrix.cells import Matrix
from conformance.results.invocation import Invocation, Places
from conformance.results.secrets.harmless import VARIABLE, is_secret_name


def invocation_of(config: pytest.Config, matrix: Matrix) -> Invocation:
    """Only the options that choose cases are kept: any other could hold a secret."""
    places, given = Places(), config.getoption("conformance_invocation")
    if given is None:
        start = places.invocation(_launch(config, matrix, places))
    else:
        try:
            start = Invocation.model_validate_json(given)
        except ValueError:
            raise pytest.UsageError("--conformance-invocation is internal: remove it.") from None
    if start.in_python:
        return start
    choice = places.line(_choice(config, places))
    return Invocation(
        command=f"{start.command} {choice}".rstrip(),
        files=list(dict.fromkeys(start.files + places.files)),
        variables=_variables(matrix) | start.variables,
    )


def _launch(config: pytest.Config, matrix: Matrix, places: Places) -> list[str]:
    is_shipped = matrix.file.parent == shipped.MATRICES
    name = matrix.file.stem if is_shipped else places.file(matrix.file)
    if config.inipath == CHECKS_FOLDER / "run.ini":
        return ["conformance", "run", name]
    return ["pytest", f"--conformance-matrix={name}"]


def _choice(config: pytest.Config, places: Places) -> list[str]:
    options, words = config.option, []
    for typed in options.file_or_dir or ():
        path, mark, test = typed.partition("::")
        words.append(places.file(path) + mark + test)
    words += ["-m", options.markexpr] * bool(options.markexpr)
    words += ["-k", options.keyword] * bool(options.keyword)
    words += [f"--deselect={test}" for test in options.deselect or () if not os.path.isabs(test)]
    words += [f"--conformance-require={name}" for name in options.conformance_require]
    words += ["--conformance-references=require"] * (options.conformance_references == "require")
    if earlier := options.conformance_rerun_failed:
        words.append(f"--conformance-rerun-failed={places.file(earlier)}")
    return words


def _variables(matrix: Matrix) -> dict[str, str]:
    """Those of the matrix that were set. Their values are not recorded."""
    written = json.dumps(matrix.as_written, default=str).replace("$$", "")
    return {
        name: "your own secret" if is_secret_name(name) else "its value for your machine"
        for name, _ in VARIABLE.findall(written)
        if name in matrix.environment
    }
