import pytest


def pytest_addoption(pluginmanager: pytest.PytestPluginManager) -> None:
    """For a checkout that is not installed. The entry point has this name, so it loads once."""
    pluginmanager.import_plugin("conformance.plugin")
