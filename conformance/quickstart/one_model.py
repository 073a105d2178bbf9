"""The matrix for one model on one device, with what the user left out filled in."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import tomli_w

from conformance.matrix import names
from conformance.matrix.cells import CellPlan
from conformance.matrix.layers import MatrixError
from conformance.matrix.read import read_matrix
from conformance.matrix.stacks import STACKS
from conformance.matrix.variables import literal
from conformance.quickstart import running_server
from conformance.results.wording.text import one_line
from conformance.supervisor import environments
from conformance.supervisor.client import Worker
from conformance.supervisor.errors import WorkerError, WorkerRefused
from conformance.worker.protocol.checkpoints import Source, Survey
from conformance.worker.protocol.records import Settings
from conformance.worker.protocol.server_command import KEY_VARIABLE
from conformance.worker.protocol.software import Probe

HEADING = "# Written by `conformance check`, for `run`, `explain` and `bisect` to read.\n"
_BEST_FIRST = ("cuda", "hpu", "xpu", "mps", "npu", "xla", "cpu")
_LONGEST_WAIT = 120.0


class Unusable(Exception):
    """The arguments name nothing that can be run. The message gives the next step."""


@dataclass(frozen=True)
class CheckArguments:
    """The arguments of `conformance check`."""

    model: str
    device: str | None
    dtypes: list[str]
    stack: str
    python: str | None
    trust_remote_code: bool
    reference_python: str | None
    prompts: list[str]
    artifact: str | None = None
    url: str | None = None
    served_name: str | None = None


def matrix_for(given: CheckArguments, say: Callable[[str], None]) -> str:
    """The text of a matrix file. Raises Unusable."""
    if given.url is not None:
        given = _with_its_server(given, given.url, say)
    elif given.served_name:
        raise Unusable("--served-name is about a server: add --url.")
    device = given.device or _best_device(given, say)
    if not (dtypes := given.dtypes):
        dtypes = [_own_dtype(_cell(given, device, None), say)]
    if _cell(given, device, dtypes).model.architecture:
        say(
            f"{given.model} is read as an architecture, so a miniature of it with random weights "
            "is tested. To test a trained model, give its Hub id (OWNER/NAME) or its folder."
        )
    return _text(given, device, dtypes)


def _with_its_server(
    given: CheckArguments, typed: str, say: Callable[[str], None]
) -> CheckArguments:
    if names.folded(given.stack) not in ("torch", "openai"):
        raise Unusable("--url names a server, which has no other stack: remove --stack.")
    if "architecture" in _model(given)[1]:
        raise Unusable(
            f"There is no folder {given.model!r}. MODEL is the checkpoint that the server's model "
            "was made from: give its Hub id (OWNER/NAME) or its folder."
        )
    try:
        urls = running_server.candidates(typed)
    except ValueError:
        raise Unusable("--url: write it like http://localhost:8080.") from None
    device, name = given.device or "cpu", given.served_name
    cell = _cell(replace(given, stack="openai", url=urls[0]), device, given.dtypes)
    found = running_server.surveyed(cell, urls, name or given.model, Unusable)
    name = name or running_server.served_name(found, given.model, Unusable)
    if not (dtypes := given.dtypes):
        if not found.dtype:
            raise Unusable(
                "The server does not show the dtype of its model. Name it with --dtype (bf16, "
                "fp16, fp32, int8, int4, or native for a quantised checkpoint), or give a copy of "
                "its GGUF file with --artifact."
            )
        dtypes = [found.dtype]
        say(one_line(f"The server's dtype is {found.dtype}, according to {found.dtype_from}."))
    if not given.device:
        say("A server does not show its device, so the results say cpu. --device names another.")
    return replace(
        given, stack="openai", device=device, dtypes=dtypes, url=found.url, served_name=name
    )


def _text(given: CheckArguments, device: str, dtypes: list[str] | None) -> str:
    kind, stack = names.folded(device).partition(":")[0], names.folded(given.stack)
    target: Settings = {"device": device, "stack": _anchored(given.stack), "required": True}
    if given.python:
        target["python"] = _interpreter(given.python)
    if given.reference_python:
        target["reference"] = {"python": _interpreter(given.reference_python)}
    if dtypes:
        target["dtypes"] = dtypes
    if (kind, stack) == ("hpu", "torch") and "PT_HPU_LAZY_MODE" not in os.environ:
        target["env"] = {"PT_HPU_LAZY_MODE": "0"}  # stock torch has no lazy mode
    name = kind if stack in ("torch", kind) else f"{stack if stack in STACKS else 'custom'}-{kind}"
    model_name, model = _model(given)
    if given.artifact is not None:
        if not os.path.exists(path := os.path.abspath(os.path.expanduser(given.artifact))):
            raise Unusable(f"--artifact: there is no {given.artifact}.")
        model["artifact"] = literal(path)
    if given.url:
        name, target["options"] = "server", _server_options(given.url, given.served_name)
    matrix: Settings = {"models": {model_name: model}, "targets": {name_from(name): target}}
    if given.prompts:
        matrix["prompts"] = [literal(os.path.abspath(os.path.expanduser(f))) for f in given.prompts]
    return HEADING + tomli_w.dumps(matrix)


def _server_options(url: str, served_name: str | None) -> Settings:
    options = {"url": literal(url), **({"model": literal(served_name)} if served_name else {})}
    if os.environ.get(KEY_VARIABLE, "").strip():
        options["api_key"] = f"${{{KEY_VARIABLE}}}"
    return options


def _interpreter(typed: str) -> str:
    return _anchored(typed) if os.path.dirname(typed) else typed


def _model(given: CheckArguments) -> tuple[str, Settings]:
    typed = given.model.strip().removeprefix("https://huggingface.co/")
    path = Path(os.path.abspath(os.path.expanduser(typed)))
    if os.path.isfile(path):
        if path.suffix.lower() == ".toml":
            raise Unusable(f"{typed} is a matrix: give it to `conformance run`.")
        if path.suffix.lower() == ".gguf":
            raise Unusable(
                f"{typed} is a file for a server. Name the checkpoint that it was made from, and "
                "give the server that has loaded it with --url."
            )
        raise Unusable(f"{typed} is a file: name the folder that holds the model's config.json.")
    trust = {"trust_remote_code": True} if given.trust_remote_code else {}
    if typed and os.path.isdir(path):
        return name_from(path.name), {"source": literal(str(path)), **trust}
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*/?", typed):
        return name_from(path.name), {"source": typed.removesuffix("/"), **trust}
    if re.fullmatch(r"\w[\w.-]*", typed):
        return name_from(f"{typed.lower()}-mini"), {"architecture": typed}
    raise Unusable(f"There is no folder {typed!r}: name one, a Hub id or an architecture.")


def name_from(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._+-]+", "-", text).strip("._+-")[:100] or "model"


def _anchored(path: str) -> str:
    """A relative path in a matrix would count from the matrix's folder."""
    is_a_stack = names.folded(path) in STACKS or not re.search(r"[/\\]|\.py", path)
    return path if is_a_stack else literal(os.path.abspath(os.path.expanduser(path)))


def _cell(given: CheckArguments, device: str, dtypes: list[str] | None) -> CellPlan:
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "check.toml")).write_text(_text(given, device, dtypes), "utf-8")
        try:
            return next(iter(read_matrix(str(file), Path.cwd(), os.environ).cells.values()))
        except MatrixError as error:
            key = error.key[2] if error.key[2:] else None
            if key == "reference":
                key = "reference-python"
            if key == "options" and given.url:
                key = "api-key" if error.key[-1] == "api_key" else "url"
            elif key == "options":
                raise Unusable(
                    f"The {given.stack} stack needs options: give a running server with --url. "
                    "Only a matrix can give others; `conformance init` writes one to start from."
                ) from None
            flag = f"--{str(key).removesuffix('s')}: " if key else ""
            raise Unusable(flag + error.problem if error.key else str(error)) from None


def _best_device(given: CheckArguments, say: Callable[[str], None]) -> str:
    declared = STACKS.get(names.folded(given.stack))
    kinds = [k for k in _BEST_FIRST if not (declared and declared.kinds) or k in declared.kinds]
    if given.stack == "torch":
        kinds.remove("xla")  # which has a stack of its own
    targets = [_cell(given, kind, None).target for kind in kinds]
    try:
        with Worker(environments.for_target(targets[0])) as worker:
            for target in targets[:-1]:
                if not worker.ask(Probe(target.stack_spec), _LONGEST_WAIT).absent:
                    return target.device
    except WorkerRefused as error:
        raise Unusable(str(error)) from None
    except WorkerError as error:  # a verdict on the CPU would hide a broken driver
        raise Unusable(f"Looking for a device failed ({error}): name one with --device.") from None
    if kinds[:-1] and kinds[-1] == "cpu":
        say("No accelerator was found, so the CPU is judged.")
    return kinds[-1]


def _own_dtype(cell: CellPlan, say: Callable[[str], None]) -> str:
    found, stack = None, cell.target.declaration
    with contextlib.suppress(WorkerError):  # the run reports it
        if source := cell.model.source:
            with Worker(environments.for_files(cell.target)) as worker:
                found = worker.ask(Survey([Source(source, None, {})]), _LONGEST_WAIT)[0].dtype
    if (found or "fp32") in (*stack.dtypes, *stack.other_dtypes):
        return found or "fp32"
    say(f"The {cell.target.stack} stack has no {found or 'fp32'}, so {stack.dtypes[0]} is judged.")
    return stack.dtypes[0]
