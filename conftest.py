# Also an entry point of the same name, so it is registered once whether or not it is installed.
pytest_plugins = ["conformance.plugin"]
