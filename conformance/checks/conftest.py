import pytest

from conformance.plugin import activate


def pytest_configure(config: pytest.Config) -> None:
    """Collecting the checks with no matrix named runs the default one."""
    activate(config)
