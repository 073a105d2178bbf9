"""Gather the wheels that the short calibration needs on a Linux machine with no network."""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent.parent
# Wherever torch and transformers are, these are too. A copy of ours would replace the one that the
# machine's torch was tested with. pip is there to install the others.
_PRESENT = ("numpy", "jinja2", "markupsafe", "packaging", "pyyaml", "tqdm", "pip")
_GLIBCS = (17, 24, 27, 28)  # pip matches each exactly


def main() -> None:
    parser = argparse.ArgumentParser(f"python -m {__package__}.wheels", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python-version", default="3.12", help="that machine's; default: 3.12")
    parser.add_argument("--machine", default="x86_64", help="its `uname -m`; default: x86_64")
    options = parser.parse_args()
    folder = options.folder
    if any(folder.glob("*.whl")):
        parser.error(f"{folder} holds wheels already. Name an empty folder.")
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBCS)]
    _pip("wheel", "--no-deps", "--wheel-dir", folder, CHECKOUT)
    _pip(
        *("download", "--only-binary=:all:", "--python-version", options.python_version),
        *(f"--platform={tag}_{options.machine}" for tag in tags),
        *("--dest", folder, *folder.glob("*.whl")),
    )
    for wheel in list(folder.glob("*.whl")):
        if wheel.name.partition("-")[0].lower() in _PRESENT:
            wheel.unlink()
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{folder} holds {len(sizes)} wheels, of {sum(sizes) / 2**20:.1f} MiB in all.")


def _pip(*words: object) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, words)]).returncode:
        sys.exit(f"`pip {words[0]}` failed, so the wheels are not complete.")


if __name__ == "__main__":
    main()
