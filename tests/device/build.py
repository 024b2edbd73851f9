"""Compiles the stand-in device, once for each torch and each version of its source. Importing this loads nothing."""

import hashlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

SOURCE = Path(__file__).with_name("standin.cpp")
FOLDER = Path(__file__).parents[2] / "build" / "standin"


def _compiler():
    return shlex.split(os.environ.get("CXX") or "c++")


def obstacle():
    """Why there can be no stand-in here, if there cannot. A compiler that fails is no such reason."""
    if torch.__version__ < "2.14":
        return "the stand-in device is written for the C++ API of torch 2.14"
    if shutil.which(name := _compiler()[0]) is None:
        return f"the stand-in device needs a C++ compiler, and `{name}` was not found; install one, or set CXX"
    return None


def library_path(folder=FOLDER):
    return folder / f"{torch.__version__}-{hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:16]}.so"


def build(folder=FOLDER):
    """Of several processes that call this at once, one compiles and the others wait."""
    library, root = library_path(folder), Path(torch.__file__).parent
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if library.exists():
            return
        partial = library.with_suffix(".partial")
        command = [*_compiler(), "-std=c++20", "-shared", "-fPIC", SOURCE, "-o", partial]
        command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}", "-isystem", root / "include"]
        command += ["-L", root / "lib", "-lc10", "-ltorch_cpu"]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"The stand-in device did not compile:\n{done.stderr}")
        partial.replace(library)


if __name__ == "__main__":
    if reason := obstacle():
        print(f"Not built: {reason}.")
    else:
        build()
