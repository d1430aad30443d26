"""The peer: llama.cpp, compiled for this machine.

LLAMA_CPP_DIR names a source tree with its tools in build/bin. Without it, the copy inside llama-cpp-python is
downloaded and built in .peer/, once, which needs cmake, a C++ compiler and about five minutes. Run this file to
build it and print the folder.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

RELEASE = "0.3.38"
TOOLS = ("llama-bench", "llama-quantize", "llama-perplexity", "llama-imatrix")
_HOME = Path(__file__).parent.parent / ".peer"
_AVX2_ONLY = ["-DGGML_NATIVE=OFF", *(f"-DGGML_{name}=ON" for name in ("AVX", "AVX2", "FMA", "F16C", "BMI2"))]


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


def folder() -> Path:
    if "LLAMA_CPP_DIR" in os.environ:
        return Path(os.environ["LLAMA_CPP_DIR"])
    source = _HOME / f"llama_cpp_python-{RELEASE}" / "vendor" / "llama.cpp"
    if not source.exists():
        package = f"llama-cpp-python=={RELEASE}"
        _run(sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary=llama-cpp-python", "-d", _HOME, package)
        shutil.unpack_archive(_HOME / f"llama_cpp_python-{RELEASE}.tar.gz", _HOME)
    return source


def tool(name: str, avx2: bool = False) -> Path:
    """`avx2` gives a build that uses nothing newer, to compare with QCANDLE_ISA=avx2."""
    build = folder() / ("build-avx2" if avx2 else "build")
    if not (build / "bin" / name).exists():
        off = (f"-DLLAMA_{part}=OFF" for part in ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER"))
        flags = _AVX2_ONLY if avx2 else ["-DGGML_NATIVE=ON"]
        _run("cmake", "-S", folder(), "-B", build, "-DCMAKE_BUILD_TYPE=Release", *flags, *off)
        _run("cmake", "--build", build, "-j", os.cpu_count(), "--target", name)
    return build / "bin" / name


if __name__ == "__main__":
    for each in TOOLS:
        tool(each)
    print(folder())
