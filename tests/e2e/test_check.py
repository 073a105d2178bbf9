"""`conformance check` and `conformance init`, as a new user types them."""

import os
import pty
import re
import subprocess

import pytest

from conformance.matrix.read import read_matrix
from tests.support.checkpoints import small_checkpoint
from tests.support.running import COMMAND, SUPPORT, Finished, execute

FEW = ("-m", "load or decode or generate")


def check(folder, *arguments, env=None):
    done = execute([*COMMAND, "check", *arguments, "--out", "out"], folder, env)
    return Finished(done.returncode, done.stdout, folder / "out")


def test_a_folder_is_judged_in_its_own_dtype_and_timed(tmp_path):
    files = small_checkpoint(model := tmp_path / "my ${model}")
    for file in (model / "tokenizer").iterdir():
        file.rename(model / file.name)
    config = model / "config.json"
    config.write_text(config.read_text().replace("float32", "bfloat16"))
    done = check(tmp_path, model.name, *FEW)
    assert done.status == 0, done.output
    assert {(case["model"], case["dtype"]) for case in done.cases} == {("my-model", "bf16")}
    assert re.fullmatch(
        r"PASS: my-model on .* passes 3 checks in bf16\.", done.output.split("\n")[-2]
    )
    assert re.search(r"\n  decode +pass +\d+%  Decoding", done.output)
    assert "\x1b" not in done.output
    statement = done.folder / "dashboard" / "statements" / f"{done.cases[0]['target']}.html"
    assert done.output.split("\n")[-3] == f"Conformance statement: {statement}"
    assert "Partial pass" in statement.read_text(encoding="utf-8")
    speed = done.case(check="generate")["speed"]
    assert 0 < speed["first_token_seconds"] < 32 / speed["tokens_per_second"] + 5
    assert speed["peak_bytes"] > os.path.getsize(f"{files.folder}/model.safetensors")
    assert check(tmp_path, "llama").status == 4


def test_a_red_case_is_explained_and_has_a_report(tmp_path):
    hook = tmp_path / "faulty.py"
    hook.write_text(
        f"import sys\nsys.path.append({str(SUPPORT / 'planted')!r})\n"
        "class Stack:\n"
        "    def place(self, model, dtype):\n"
        "        import planted_faults\n"
        "        planted_faults.decode_kernel_skewed()\n"
        "        return model\n"
    )
    done = check(tmp_path, "Llama", "--stack", "faulty.py:Stack", "--device", "CPU", *FEW)
    assert done.status == 1, done.output
    *_, report, verdict, _ = done.output.split("\n")
    assert re.fullmatch(r"FAIL: llama-mini on .* fails decode in fp32 \(mismatch\)\.", verdict)
    assert "blame   the lab's own stack faulty.py:Stack." in done.output
    (ticket,) = done.folder.glob("ticket-*.md")
    assert report.endswith(str(ticket))
    for words in ("layers.0.self_attn", "cause: mismatch", "`transformers`", "--device cpu"):
        assert words in ticket.read_text(encoding="utf-8")


def test_on_a_terminal_there_is_a_bar_and_an_absent_device_gives_no_verdict(tmp_path):
    ours, theirs = pty.openpty()
    command = [*COMMAND, "check", "llama", "--device", "cuda:99", "--dtype", "float16"]
    env = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command, cwd=tmp_path, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):  # how a terminal ends
            while True:
                shown += os.read(ours, 4096)
    assert process.returncode == 1
    assert "━" in shown.decode()
    assert re.search(r"NO VERDICT: .*cuda", shown.decode())
    assert len(list(tmp_path.glob("reports/runs/*/run.json"))) == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["./nowhere/model"], "There is no folder"),
        (["lab.toml"], "give it to `conformance run`"),
        (["llama", "--device", "cdua"], "--device: unknown device 'cdua'; did you mean 'cuda'?"),
        (["llama", "--device=cpu", "--dtype", "bf61"], "did you mean 'bf16'?"),
        (["llama", "--device=cpu", "--dtype", "int4"], "--dtype: the torch stack has no int4"),
        (["llama", "--stack", "opnvino"], "--stack: unknown stack 'opnvino'; did you mean"),
        (["llama", "--stack", "openai"], "needs options"),
        (["llama", "--python", "no/python"], "There is no Python at"),
        (["llama", "--device=cpu", "--dtyp", "bf16"], "did you mean '--dtype'?"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(tmp_path, arguments, words):
    (tmp_path / "lab.toml").touch()
    done = check(tmp_path, *arguments)
    assert (done.status, words in done.output) == (4, True), done.output
    assert not done.folder.exists()


def test_init_writes_a_matrix_for_what_is_present_and_never_overwrites(tmp_path):
    done = execute([*COMMAND, "init"], tmp_path)
    assert done.returncode == 0, done.stdout
    targets = read_matrix("matrix.toml", tmp_path, {}).document.targets
    assert {"cpu", "torchao-cpu"} <= targets.keys()
    assert "npu" not in targets

    file = tmp_path / "matrix.toml"
    examples = re.sub(r"(?m)^# (\[|\w+ = )(?!\"prompts)", r"\1", file.read_text(encoding="utf-8"))
    file.write_text(examples, encoding="utf-8")
    assert read_matrix("matrix.toml", tmp_path, {}).document.known
    assert execute([*COMMAND, "init"], tmp_path).returncode == 4
    assert file.read_text(encoding="utf-8") == examples
