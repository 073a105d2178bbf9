"""Make the feature table of the real llama-server and the real vLLM.

    python -m benchmarks.servers.features OUT --llama-server PROGRAM --vllm-python PYTHON

Either engine may be left out. Further arguments go to `conformance run`, such as `-m speculation`.
The table is printed, and kept in OUT/site/features.md. It includes the earlier runs in OUT.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.servers.gguf_files import write_gguf
from conformance.exports.features import API_CHECKS
from conformance.matrix.features import LLAMA_SERVER, shipped_features
from conformance.results.folder import new_run_id

_COMMAND = [sys.executable, "-m", "conformance"]
_VLLM_FLAGS = ["--dtype", "bfloat16", "--enforce-eager", "--max-model-len", "2048"]
_VLLM_FLAGS += ["--kv-cache-memory-bytes", "500000000"]


def _target(name: str, dtype: str, command: list[str]) -> str:
    return f"""
[targets.{name}]
device = "cpu"
stack = "openai"
dtypes = ["{dtype}"]
options.command = {json.dumps(command)}
features = {json.dumps(list(shipped_features(LLAMA_SERVER)))}
"""


def _matrix(folder: Path, out: Path, engine: str, program: str) -> str:
    """One for each engine, since only llama-server serves the GGUF file."""
    used = (check for each in shipped_features(engine).values() for check in each["checks"])
    checks = list(dict.fromkeys([*used, *API_CHECKS]))
    text = f"checks = {json.dumps(checks)}\nlengths = [512]\n"
    text += f"[models.model]\nsource = {json.dumps(str(folder))}\n"
    if engine != LLAMA_SERVER:
        module = [program, "-m", "vllm.entrypoints.openai.api_server"]
        command = [*module, "--model", "{source}", "--port", "{port}", *_VLLM_FLAGS]
        return text + _target(engine, "bf16", command)
    text += f"artifact = {json.dumps(str(write_gguf(folder, out / 'model-f16.gguf')))}\n"
    command = [program, "-m", "{artifact}", "--port", "{port}", "--threads", "1", "-c", "4096"]
    # Flash attention sums in fp16 on a CPU, which `long` finds whatever the feature is.
    return text + _target(engine, "fp16", [*command, "--flash-attn", "off"])


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--llama-server", metavar="PROGRAM")
    parser.add_argument("--vllm-python", metavar="PYTHON")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama, or its folder"
    )
    given, more = parser.parse_known_args()
    programs = {LLAMA_SERVER: given.llama_server, "vllm": given.vllm_python}
    if not any(programs.values()):
        parser.error("name --llama-server, --vllm-python, or both")
    folder, out = Path(given.model).absolute(), given.out.absolute()
    if not folder.is_dir():
        folder = Path(snapshot_download(given.model, allow_patterns=["*.json", "*.safetensors"]))
    out.mkdir(parents=True, exist_ok=True)
    status = 0
    for engine, program in programs.items():
        if program:
            matrix = out / f"{engine}.toml"
            program = str(Path(program).absolute()) if Path(program).exists() else program
            matrix.write_text(_matrix(folder, out, engine, program), encoding="utf-8")
            run = ["run", str(matrix), "--out", str(out / "runs" / new_run_id()), *more]
            status |= subprocess.run([*_COMMAND, *run], check=False).returncode
    report = ["report", str(out / "runs"), "--out", str(out / "site")]
    if subprocess.run([*_COMMAND, *report], check=False).returncode:
        return 1
    print((out / "site" / "features.md").read_text(encoding="utf-8"))
    return status


if __name__ == "__main__":
    sys.exit(main())
