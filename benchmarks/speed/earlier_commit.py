"""An earlier commit's code, to run beside this checkout's."""

import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def unpacked(commit: str, scratch: str) -> str:
    archive = subprocess.check_output(["git", "archive", commit], cwd=CHECKOUT)
    Path(folder := f"{scratch}/earlier").mkdir()
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    return folder
