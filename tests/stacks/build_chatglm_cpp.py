"""Install chatglm-cpp from source, with one compiler for each core.

Its setup.py passes a bare `-j`, which starts a compiler for every file at once.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from unearth import PackageFinder

SETTINGS = {
    "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses its older submodules
    # The kernels are C and stay optimised. The C++ around them builds much faster without.
    "CMAKE_ARGS": "-DCMAKE_CXX_FLAGS_RELEASE=-g0 -DCMAKE_INTERPROCEDURAL_OPTIMIZATION=OFF",
}


def main():
    if importlib.util.find_spec("chatglm_cpp"):
        return
    with tempfile.TemporaryDirectory() as source:
        finder = PackageFinder(no_binary=[":all:"])
        finder.download_and_unpack(finder.find_best_match("chatglm-cpp==0.4.2").best.link, source)
        setup = Path(source, "setup.py")
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", os.cpu_count())
        text = setup.read_text()
        assert '[f"-j"]' in text
        setup.write_text(text.replace('[f"-j"]', f'["-j{jobs}"]'))
        command = [sys.executable, "-m", "pip", "install", source]
        subprocess.run(command, env={**os.environ, **SETTINGS}, check=True)


if __name__ == "__main__":
    main()
