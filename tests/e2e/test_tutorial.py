"""docs/tutorial.md works as written: its commands, on its files, print what it shows."""

import re
import shlex
import sys

import pytest

from tests.support.running import CHECKOUT, COMMAND, Finished, execute

PAGE = (CHECKOUT / "docs" / "tutorial.md").read_text("utf-8")
FILES = re.findall(r"```(?:python|toml)\n# (\S+)\n(.*?)```", PAGE, re.S)
SESSION = "".join(re.findall(r"```console\n(.*?)```", PAGE, re.S))
STEPS = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", SESSION, re.M)  # a command, and its output


def without_figures(line):
    """Another CPU has other figures, and so perhaps another worst prompt."""
    line = re.sub(r"prompt '\w+'", "prompt", " ".join(line.split()))
    return re.sub(r"(?<![\w.])\d[\d,.]*(e-\d+)?", "N", line)


def missing_lines(shown, printed):
    """The page may leave out lines, and has `...` for a part of one."""
    lines = [without_figures(line) for line in printed.splitlines()]

    def is_printed(line):
        pattern = ".*".join(map(re.escape, without_figures(line).split("...")))
        return any(re.fullmatch(pattern, each) for each in lines)

    return [line for line in shown.splitlines() if line and not is_printed(line)]


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    for name, text in FILES:
        (tmp_path / name).write_text(text, "utf-8")
    env = {"CONFORMANCE_CACHE": str(tmp_path / "cache")}  # a newcomer's store is empty
    statuses = []
    for command, shown in STEPS:
        typed = re.sub("^conformance", lambda _: shlex.join(COMMAND), command)
        typed = re.sub("^python", lambda _: shlex.quote(sys.executable), typed)
        done = execute(["sh", "-c", typed], tmp_path, env)
        assert missing_lines(shown, done.stdout) == [], f"$ {command}\n{done.stdout}"
        statuses.append(done.returncode)
    assert statuses == [0, 1, 0, 0, 0, 0, 0, 0]
    assert "Partial pass" in (tmp_path / "first/dashboard/statements/stock.html").read_text("utf-8")
    assert Finished(1, "", tmp_path / "first").case(verdict="fail")["blame"] == "stack"
    (page,) = tmp_path.glob("first/dashboard/cases/*.html")
    assert "model.layers.1.mlp.act_fn" in page.read_text("utf-8")
