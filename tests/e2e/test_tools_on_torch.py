"""`tools` on a stack that holds a torch model, where only the rendering can be wrong."""

import shutil

import pytest

from tests.e2e.test_own_inputs import DROPS_TOOLS
from tests.support.forks import fork
from tests.support.reciting import reciter_checkpoint
from tests.support.running import CPU, MINI

ESCAPES = (
    "transformers/utils/chat_template_utils.py",
    "def tojson(x, ensure_ascii=False,",
    "def tojson(x, ensure_ascii=True,",
)
TOP = 'dtypes = ["fp32"]\nchecks = ["tools"]\n'


def model(folder):
    return f'[models.reciter]\nsource = "{folder}"\n'


def test_a_stack_that_drops_tools_is_red(run, tmp_path):
    (tmp_path / "drops.py").write_text(DROPS_TOOLS)
    dropping = '[targets.drops]\ndevice = "cpu"\nstack = "drops.py:Stack"\n'
    finished = run(TOP + model(reciter_checkpoint()) + MINI + CPU + dropping)
    healthy = finished.case(model="reciter", target="cpu")
    assert (healthy["verdict"], healthy["gaps"]) == ("pass", [])
    case = finished.case(model="reciter", target="drops")
    assert (case["verdict"], case["cause"], case["blame"]) == ("fail", "chat-template", "stack")
    assert "Tool: " in case["message"]
    assert "chat template has no tools" in finished.case(model="mini", target="cpu")["message"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "holder"),
    [
        ("", "the template alone"),
        # Only transformers knows this tag.
        ("{% generation %}{% endgeneration %}", "the trusted transformers"),
    ],
)
def test_a_fork_that_changes_tools_is_red(run, tmp_path, more, holder):
    folder = shutil.copytree(reciter_checkpoint(), tmp_path / "reciter")
    with (folder / "chat_template.jinja").open("a") as template:
        template.write(more)
    forked = f"env.PYTHONPATH = '{fork(tmp_path / 'fork', ESCAPES)}'\n"
    case = run(TOP + model(folder) + CPU + forked).case()
    assert (case["cause"], case["blame"]) == ("chat-template", "transformers")
    assert holder in case["message"] and "order of keys or escapes" in case["message"]
