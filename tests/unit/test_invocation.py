"""The command that a run records: it repeats the selection, and has no path or secret."""

import argparse
from types import SimpleNamespace

from conformance.catalogue import CHECKS_FOLDER
from conformance.cli import check
from conformance.matrix.read import read_matrix
from conformance.plugin.invocation import invocation_of
from conformance.results.invocation import Places
from tests.support.running import CPU, MINI


def recorded(matrix, given=None, ini=CHECKS_FOLDER / "run.ini", **chosen):
    names = ("file_or_dir", "markexpr", "keyword", "deselect", "conformance_rerun_failed")
    options = {**dict.fromkeys(names), "conformance_require": [], "conformance_references": ""}
    option = SimpleNamespace(**options | chosen)
    config = SimpleNamespace(option=option, inipath=ini, getoption=lambda _: given)
    return invocation_of(config, matrix).without_secrets(matrix.scrubber)


def test_a_file_is_named_from_here_or_by_as_little_as_tells_it_apart(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    places = Places()
    typed = ["own/a b.txt", tmp_path / "x" / "p.txt", "../y/p.txt", "../x/p.txt"]
    line = places.line([*map(places.file, typed), places.variable("P", "a Python"), "$HOME"])
    assert line == """'./own/a b.txt' ./p.txt ./y/p.txt ./p.txt "$P" '$HOME'"""
    assert places.invocation([]).needs == [
        "Run it in a folder that holds own/a b.txt, p.txt, y/p.txt.",
        "Set P to a Python.",
    ]


def test_a_run_records_its_selection_and_the_names_of_its_variables(tmp_path):
    env = 'env = { A = "${LAB_TOKEN}", B = "${MODE:-fast}", C = "$${NO}" }'
    (tmp_path / "lab.toml").write_text(MINI + CPU + env)
    matrix = read_matrix("lab.toml", tmp_path, {"LAB_TOKEN": "s3cr3t-v4lue", "NO": "1"})
    found = recorded(matrix, markexpr="bf16 and not long", keyword="not s3cr3t-v4lue")
    assert found.command == "conformance run ./lab.toml -m 'bf16 and not long' -k 'not ***'"
    assert (found.files, found.variables) == (["lab.toml"], {"LAB_TOKEN": "your own secret"})
    smoke = recorded(read_matrix("smoke", tmp_path, {}), ini=None)
    assert (smoke.command, smoke.needs) == ("pytest --conformance-matrix=smoke", [])


def test_check_records_the_device_and_dtype_that_it_chose(tmp_path):
    url = "http://localhost:1/v1"
    (model := tmp_path / "llama").mkdir()
    (file := tmp_path / "check.toml").write_text(
        f"[models.m]\nsource = '{model}'\n[targets.server]\ndevice = 'cpu'\nstack = 'openai'\n"
        f"dtypes = ['fp16']\noptions = {{ url = '{url}' }}\n"
    )
    check.configure(parser := argparse.ArgumentParser())
    typed = [str(model), "--url", url, "--api-key", "k3y", "--reference-python", "/opt/py"]
    given = check._invocation(parser.parse_args(typed), file).model_dump_json()
    assert recorded(read_matrix(str(file), tmp_path, {}), given, markexpr="decode").command == (
        'conformance check ./llama --device cpu --dtype fp16 --url "$SERVER_URL" '
        '--reference-python "$REFERENCE_PYTHON" -m decode'
    )
