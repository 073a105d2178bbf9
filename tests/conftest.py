import contextlib
import os
from functools import partial

import pytest

from tests.support.running import run_matrix

collect_ignore = ["stacks", "windows"]  # each has a tox environment of its own

with contextlib.suppress(ImportError):  # the stacks' environments do without it
    from hypothesis import settings

    seeded = {"derandomize": True, "max_examples": 100, "deadline": None, "database": None}
    settings.register_profile("seeded", **seeded)
    settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: run by `tox -e slow`, and not by `tox`")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """One store for the whole session, and never the user's."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONFORMANCE_CACHE", str(folder))
        patch.setenv("HF_MODULES_CACHE", str(folder / "modules"))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("CONFORMANCE_CORES", "2")  # so that runs go the same way on any machine
        for name in ("PYTEST_ADDOPTS", "FORCE_COLOR", "PY_COLORS"):
            if name in os.environ:
                patch.delenv(name)
        yield folder


@pytest.fixture
def run(tmp_path):
    return partial(run_matrix, tmp_path)
