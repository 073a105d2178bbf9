"""For `conformance check --url`: find out what the user left out about a running server."""

import os
import re
from collections.abc import Callable
from urllib.parse import urlsplit

from conformance.matrix.cells import CellPlan
from conformance.results.wording.phrases import some_of
from conformance.supervisor import environments
from conformance.supervisor.client import Worker
from conformance.supervisor.errors import WorkerError, WorkerRefused
from conformance.worker.protocol.server_command import KEY_VARIABLE
from conformance.worker.protocol.servers import ServerSurvey, SurveyServer
from conformance.worker.protocol.verdicts import Cause

_LONGEST_WAIT = 60.0
_A_ROUTE = re.compile(r"/(?:chat/completions|completions|models)$")


def candidates(typed: str) -> list[str]:
    """Where the API may begin, the likeliest first. Raises ValueError."""
    text = typed.strip()
    parts = urlsplit(text if "://" in text else f"http://{text}")
    path = _A_ROUTE.sub("", parts.path.rstrip("/"))
    paths = [path] if re.search(r"/v\d+$", path) else [f"{path}/v1", path]
    return [parts._replace(path=each, fragment="").geturl() for each in paths]


def surveyed(
    cell: CellPlan, urls: list[str], name: str | None, refuse: Callable[[str], Exception]
) -> ServerSurvey:
    """`name` is the model's on the server. `refuse` makes the exception to raise."""
    key = os.environ.get(KEY_VARIABLE, "").strip() or None
    try:
        with Worker(environments.for_files(cell.target)) as worker:
            found = worker.ask(SurveyServer(urls, key, name, cell.model.artifact), _LONGEST_WAIT)
    except WorkerError as error:
        if not isinstance(error, WorkerRefused):
            raise refuse(f"The server at {urls[0]} cannot be used yet ({error}).") from None
        if error.cause is Cause.UNREACHABLE:
            raise refuse(f"No server answers at {urls[0]}: start it, or correct --url.") from None
        raise refuse(str(error)) from None
    if found.rejects_key:
        what = "rejects the API key" if key else "needs an API key"
        raise refuse(f"The server {what}: set {KEY_VARIABLE}, or give --api-key.")
    return found


def served_name(found: ServerSurvey, model: str, refuse: Callable[[str], Exception]) -> str | None:
    """None if the server has only one model."""
    if len(found.models) == 1:
        return None
    if model in found.models:
        return model
    if not found.models:
        raise refuse(
            f"{found.url} lists no model. Check that it is an OpenAI-compatible API; if it is, "
            "name its model with --served-name."
        )
    raise refuse(f"The server has {some_of(found.models)}: choose one with --served-name.")
