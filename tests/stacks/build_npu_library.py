"""Install intel-npu-acceleration-library on any Linux, against the openvino wheel.

Its own build accepts only Ubuntu, and downloads OpenVINO from Intel's site.
"""

import importlib.util
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from unearth import PackageFinder

NAME, VERSION = "intel_npu_acceleration_library", "1.4.0"


def main():
    packages = Path(sysconfig.get_path("purelib"))
    library = packages / NAME / "lib" / f"lib{NAME}.so"
    if library.exists():
        return
    openvino = Path(importlib.util.find_spec("openvino").origin).parent
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch)
        finder = PackageFinder(no_binary=[":all:"])  # pip would run the build to read metadata
        finder.download_and_unpack(finder.find_best_match(f"{NAME}=={VERSION}").best.link, source)
        shutil.copytree(source / NAME, packages / NAME, dirs_exist_ok=True)
        shutil.copytree(
            source / f"{NAME}.egg-info", packages / f"{NAME}.egg-info", dirs_exist_ok=True
        )
        library.parent.mkdir(exist_ok=True)
        (runtime,) = (openvino / "libs").glob("libopenvino.so*")
        shutil.copytree(openvino / "libs", library.parent, dirs_exist_ok=True)
        (library.parent / "libopenvino.so").unlink(missing_ok=True)
        (library.parent / "libopenvino.so").symlink_to(runtime.name)
        command = ["g++", "-std=c++14", "-O1", "-shared", "-fPIC", "-march=native"]
        command += ["-D_GLIBCXX_USE_CXX11_ABI=0"]  # as the manylinux wheel was built
        command += [f"-I{source / 'include'}", f"-I{openvino / 'include'}"]
        subprocess.run(
            [*command, source / "src" / "bindings.cpp", runtime, "-o", library], check=True
        )


if __name__ == "__main__":
    main()
