"""The worker's entry script: claim the pipes, then load this folder as a package and serve."""

import faulthandler
import importlib.util
import os
import sys
import types

NO_NUMPY = 78  # an exit code: EX_CONFIG


def main() -> None:
    # Before any vendor import, so that nothing it prints or reads touches the protocol.
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()

    if not importlib.util.find_spec("numpy"):  # without it we cannot even reply
        sys.exit(NO_NUMPY)

    # Only this folder becomes importable, not the packages of the environment that it lies in.
    folder = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != folder]
    package = types.ModuleType("conformance_worker")
    package.__path__ = [folder]
    sys.modules[package.__name__] = package
    importlib.import_module("conformance_worker.server").serve(requests, replies)


if __name__ == "__main__":
    main()
