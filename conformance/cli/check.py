"""`conformance check`: one model on one device, with no matrix file."""

import argparse
import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from conformance.cli import UsageError, explain, read_named, unrecognized

if TYPE_CHECKING:
    from rich.console import Console

    from conformance.results.folder import Run
    from conformance.results.invocation import Invocation

HELP = "judge one model on one device or server, with no matrix file"
PASSES_ON = True


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = 'Other arguments go to pytest, such as -m "decode or chat".'
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hub id, a folder, or an architecture such as llama")
    add("--device", metavar="D", help="such as cuda:1, hpu or cpu (default: the best one present)")
    add("--dtype", metavar="T", action="append", help="repeatable (default: the checkpoint's own)")
    add("--stack", metavar="S", default="torch", help="such as openvino (default: %(default)s)")
    add(
        "--url", help="judge a running server; MODEL is the checkpoint that its model was made from"
    )
    add("--artifact", metavar="FILE", help="the file that is served (default: the one it names)")
    add("--api-key", metavar="KEY", help="the server's key (default: SERVER_API_KEY)")
    add("--served-name", metavar="NAME", help="the server's name for the model, if it has several")
    add("--python", metavar="P", help="the interpreter that has the stack (default: this one)")
    add(
        "--reference-python",
        metavar="P",
        help="a Python with stock transformers, for the references and as the trusted answer",
    )
    add("--prompts", metavar="FILE", action="append", help="your own prompts too; repeatable")
    add("--out", metavar="DIR", type=Path, help="the run folder (default: in reports/runs/)")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")


def execute(options: argparse.Namespace) -> int:
    from rich.console import Console

    from conformance.cli._launching import PYTEST_FLAGS, run_checks
    from conformance.dashboard.statement.pages import statement_file
    from conformance.quickstart.verdict import show_checks, verdict_of
    from conformance.results.folder import holds_a_run, new_run_id, read_run

    console = Console(highlight=False)
    folder = (options.out or Path("reports", "runs", new_run_id())).expanduser().absolute()
    if holds_a_run(folder):
        raise UsageError(f"{folder} holds a run already: choose another folder.")
    try:
        matrix = _write_matrix(options, folder, console)
    except KeyboardInterrupt:
        return 2
    invocation = f"--conformance-invocation={_invocation(options, matrix).model_dump_json()}"
    ours = [f"--conformance-out={folder}", invocation, "--conformance-each-verdict"]
    arguments = [*ours, "-qq", "--no-summary", *options.rest]
    flags = [*options.flags, *PYTEST_FLAGS]
    status = run_checks(str(matrix), arguments, lambda words: unrecognized(words, flags))
    if not holds_a_run(folder):
        matrix.unlink()
        with contextlib.suppress(OSError):
            folder.rmdir()
        if status == 5:
            console.out("No check was selected.")
        return status
    run = read_run(folder)
    show_checks(console, run)
    ticket = _explained(run, folder) if status == 1 else None
    console.out(f"\nDashboard: {folder / 'dashboard' / 'index.html'}")
    if ticket:
        console.out(f"Report for a ticket: {ticket}")
    elif status == 0 and (statement := statement_file(run, folder)):
        console.out(f"Conformance statement: {statement}")
    console.print(verdict_of(run), soft_wrap=True)
    return status


def _write_matrix(options: argparse.Namespace, folder: Path, console: "Console") -> Path:
    from conformance.quickstart.one_model import HEADING, CheckArguments, Unusable, matrix_for
    from conformance.worker.protocol.server_command import KEY_VARIABLE

    dtypes = [each for typed in options.dtype or () for each in typed.split(",")]
    given = CheckArguments(
        model=options.model,
        device=options.device,
        dtypes=dtypes,
        stack=options.stack,
        python=options.python,
        trust_remote_code=options.trust_remote_code,
        reference_python=options.reference_python,
        prompts=options.prompts or [],
        artifact=options.artifact,
        url=options.url,
        served_name=options.served_name,
    )
    if options.api_key:  # the matrix names the variable, so that no file holds the key
        os.environ[KEY_VARIABLE] = options.api_key
    file = folder / "check.toml"
    try:
        if file.exists() and not file.read_bytes().startswith(HEADING.strip().encode()):
            raise UsageError(f"{file} would be overwritten: choose another folder.")
        text = matrix_for(given, console.out)
        folder.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
    except Unusable as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        raise UsageError(f"{folder} cannot be made ({error.strerror}): choose another.") from None
    return file


def _explained(run: "Run", folder: Path) -> Path | None:
    """Explains the first cell that failed, and returns the report, if a case is red."""
    from conformance.quickstart.ticket import write_ticket
    from conformance.results.case import Verdict
    from conformance.results.opinions import software_differs

    if not any(case.verdict in (Verdict.FAIL, Verdict.ERROR) for case in run.cases):
        return None
    failures = (case for case in run.cases if case.verdict is Verdict.FAIL)
    # `explain` looks at the device, which has no part in a difference of software.
    if failed := next((case for case in failures if not software_differs(case)), None):
        print("\nRunning it again, to find where the fault begins:", flush=True)
        explain.explain_cell(folder, run, failed.cell, None)
    return write_ticket(run, folder)


def _invocation(options: argparse.Namespace, file: Path) -> "Invocation":
    """With the device and the dtypes that were chosen here, which another machine might not."""
    from conformance.results.invocation import Places

    cells, places = list(read_named(str(file)).cells.values()), Places()
    model, target = cells[0].model, cells[0].target
    source = model.source or str(model.architecture)
    words = ["conformance", "check", places.file(source) if os.path.isabs(source) else source]
    words += ["--device", target.device]
    words += [word for cell in cells for word in ("--dtype", cell.id.dtype)]
    if options.url:
        words += ["--url", places.variable("SERVER_URL", "the URL of the running server")]
    elif target.own_stack:
        path, mark, name = options.stack.rpartition(":")
        words += ["--stack", places.file(path) + mark + name]
    elif target.stack != "torch":
        words += ["--stack", target.stack]
    words += ["--artifact", places.file(options.artifact)] if options.artifact else []
    words += ["--served-name", options.served_name] * bool(options.served_name)
    if options.python:
        words += ["--python", places.variable("TARGET_PYTHON", "a Python that has the stack")]
    words += ["--trust-remote-code"] * options.trust_remote_code
    if options.reference_python:
        trusted = places.variable("REFERENCE_PYTHON", "a Python with stock transformers")
        words += ["--reference-python", trusted]
    words += [word for each in options.prompts or () for word in ("--prompts", places.file(each))]
    return places.invocation(words)
