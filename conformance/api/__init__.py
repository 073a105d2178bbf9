"""`conformance.check(model)`: judge a model that is loaded already.

The usual run goes on in a child process, and the caller's process serves as its target's worker.
"""

import contextlib
import os
import random
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from conformance.api.arguments import Arguments, File
from conformance.api.report import Report
from conformance.api.running import ChildRun
from conformance.results.folder import read_run

_ONE_AT_A_TIME = threading.Lock()  # a check changes the whole process's state while it runs


def check(
    model: object,
    *,
    source: File | None = None,
    checks: str | Iterable[str] | None = None,
    prompts: File | Iterable[File | Mapping[str, Any]] | None = None,
    out: File | None = None,
    revision: str | None = None,
    tokenizer: File | None = None,
    trust_remote_code: bool = False,
) -> Report:
    """Judge this very model, with its hooks, patches and wrappers, on its device and in its dtype.

    The model and the process are left as they were found.

    Args:
        model: a transformers model that generates, or a torch module that wraps one.
        source: the folder or Hub id of the checkpoint, or of a LoRA adapter, that gives the
            reference. By default, the one that the model was loaded from.
        checks: the names of the checks to run. By default, the usual ones.
        prompts: your own prompts too: a file, or a list of texts, records and paths of files.
        out: the run folder. By default, a new one in reports/runs/.
        revision: of `source` on the Hub.
        tokenizer: its folder or Hub id, if it is not beside the weights.
        trust_remote_code: run the code that comes with `source`. It is implied if the model was
            loaded with that code.

    Raises:
        TypeError, ValueError: there is nothing to judge, or no reference. The message says what
            to pass. A model that fails raises nothing: see `Report.raise_for_failure`.
    """
    with _ONE_AT_A_TIME, _keeping_the_process():
        given = Arguments.of(source, checks, prompts, out, revision, tokenizer, trust_remote_code)
        with ChildRun() as run:  # first, so that both processes import at once
            from conformance.worker.serving.live.session import Session  # it imports torch

            session = Session(model)
            facts = session.facts(given.source, given.revision, given.tokenizer is not None)
            run.begin(given, facts)
            with session.serving(run.send) as answer:
                for call in run.calls():
                    answer(call)
        return Report(read_run(given.folder), given.folder)


@contextlib.contextmanager
def _keeping_the_process() -> Iterator[None]:
    """Undo what imports and the model's own code do to variables, warnings and random numbers."""
    variables, of_python, of_numpy = dict(os.environ), random.getstate(), np.random.get_state()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # under `-W error`, an import would raise
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables.items() - os.environ.items())
