"""`conformance.check(model)` in a user's own pytest run, and in a notebook's kernel."""

import sys

import pytest

from tests.support.live import checkpoint_in
from tests.support.running import CHECKOUT, execute

LOAD = """
import conformance, torch, transformers

def load():
    return transformers.AutoModelForCausalLM.from_pretrained({folder!r})
"""
TESTS = """
def test_stock(tmp_path):
    conformance.check(load(), checks=["load", "decode"], out=tmp_path).raise_for_failure()

def test_patched(tmp_path):
    model = load()
    model.model.layers[1].mlp.act_fn = torch.nn.Hardswish()
    conformance.check(model, checks=["decode"], out=tmp_path).raise_for_failure()
"""
SETTINGS = """
[pytest]
filterwarnings = error::UserWarning
addopts = --strict-markers
python_files = mine_*.py
"""
CONFTEST = """
def pytest_collection_modifyitems(items):
    assert {item.name for item in items} == {"test_stock", "test_patched"}
"""
CELL = """
model = load()
model.lm_head.register_forward_hook(lambda module, arguments, output: output * 1.5)
report = conformance.check(model, checks=["load", "decode"], out="<b>run")
report
"""


@pytest.fixture(scope="module")
def preamble(tmp_path_factory):
    return LOAD.format(folder=str(checkpoint_in(tmp_path_factory.getbasetemp())))


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_inside_a_users_own_pytest_run(preamble, tmp_path, workers):
    (tmp_path / "mine_test.py").write_text(preamble + TESTS)
    (tmp_path / "pytest.ini").write_text(SETTINGS)
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "tomli_w.py").write_text("raise SystemExit('the current folder was searched')")
    # In our own run, these would select no case.
    env = {"PYTEST_ADDOPTS": f"-k 'stock or patched' -n {workers}", "PYTHONPATH": str(CHECKOUT)}
    done = execute([sys.executable, "-m", "pytest"], tmp_path, env)
    assert "1 failed, 1 passed" in done.stdout, done.stdout
    assert "E       AssertionError: FAIL: mini on live-cpu" in done.stdout
    assert "decode (mismatch): On prompt" in done.stdout
    assert "api/report.py" not in done.stdout
    assert not (tmp_path / "reports").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="the run folder's name has angle brackets")
def test_a_notebook_shows_a_table(preamble, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel")
    for name in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    cells = [nbformat.v4.new_code_cell(text) for text in (preamble, CELL)]
    notebook = nbformat.v4.new_notebook(cells=cells)
    where = {"metadata": {"path": str(tmp_path)}}
    nbclient.NotebookClient(notebook, timeout=600, resources=where).execute()
    (shown,) = (
        out.data for out in notebook.cells[1].outputs if out.output_type == "execute_result"
    )
    html, text = shown["text/html"], shown["text/plain"]
    assert html.count("<tr>") == 3 and ">pass</span>" in html and ">fail</span>" in html
    assert "&lt;b&gt;run" in html and "<b>" not in html
    assert "FAIL: mini on live-cpu" in text and "<b>run" in text
