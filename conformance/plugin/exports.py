"""Hand each case to pytest's other reporters, in the process that ran it."""

from collections.abc import Generator
from typing import Any

import pytest

from conformance.results.case import Case

CASE = pytest.StashKey[Case]()  # on the item, from the end of its call


class Exports:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, Any]:
        if call.when == "call" and CASE in item.stash:
            fields = {"model", "target", "dtype", "check", "verdict", "cause"}
            case = item.stash[CASE].model_dump(mode="json", include=fields, exclude_none=True)
            item.user_properties += case.items()
        return (yield)
