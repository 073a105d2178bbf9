"""A server's own version and file, from night to night."""

from conformance.history.changes import setup_changes
from conformance.history.nights import target_runs
from conformance.results.folder import read_run
from tests.support.run_folders import case, write_run


def changes(folder, *nights):
    origins = []
    for day, (version, served) in enumerate(nights, 1):
        versions = {"llama-server": version} if version else {}
        facts = {"stack": "openai", "device_name": "a server", "versions": versions}
        run = read_run(write_run(folder, day, case(), served=served, **facts))
        origins += [each.origin for each in target_runs(run)]
    return [(each.name, each.before, each.after) for each in setup_changes(*origins)]


def test_another_version_and_another_file_are_changes(tmp_path):
    nights = ("b1", {"m": {"file": "a.gguf"}}), ("b2", {"m": {"file": "b.gguf"}})
    expected = [("llama-server", "b1", "b2"), ("m's file", "a.gguf", "b.gguf")]
    assert changes(tmp_path, *nights) == expected


def test_a_server_that_did_not_start_has_not_changed(tmp_path):
    assert changes(tmp_path, ("b1", {"m": {"file": "a.gguf"}}), (None, {})) == []
