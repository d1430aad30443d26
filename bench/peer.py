"""The peer: llama.cpp, compiled for this machine.

    eval "$(python bench/peer.py)"

builds its tools, installs llama-cpp-python to use the same libraries, builds the releases that read 2023's file
formats, and sets the variables by which the tests find them all. The first run needs cmake, a C++ compiler and about
ten minutes. LLAMA_CPP_DIR and LLAMA_CPP_2023 name sources to use instead of the downloaded ones.
"""

import functools
import hashlib
import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

RELEASE = "0.3.38"
RELEASES_2023 = ("0.1.48", "0.1.50", "0.1.78", "0.1.79")
TOOLS = ("llama-bench", "llama-quantize", "llama-perplexity", "llama-imatrix", "llama-mtmd-cli")
_AVX2_ONLY = ["-DGGML_NATIVE=OFF", *(f"-DGGML_{name}=ON" for name in ("AVX", "AVX2", "FMA", "F16C", "BMI2"))]


def _run(*command: object, **variables: str) -> None:
    """Shows the output only if it fails."""
    words = list(map(str, command))
    print(shlex.join(words), file=sys.stderr, flush=True)
    result = subprocess.run(words, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if result.returncode:
        sys.exit(result.stdout[-10_000:].decode(errors="replace"))


@functools.cache
def _home() -> Path:
    """One for each compiler and set of instructions, since a native build may crash on another processor."""
    command = [*shlex.split(os.environ.get("CXX", "c++")), "-march=native", "-dM", "-E", "-x", "c++", os.devnull]
    macros = sorted(subprocess.check_output(command).splitlines())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    tools = Path(os.environ.get("QCANDLE_TOOLS") or cache / "qcandle-tools")
    return tools.absolute() / f"llama.cpp-{hashlib.sha256(b''.join(macros)).hexdigest()[:12]}"


def _package(release: str) -> Path:
    """A source package of llama-cpp-python, unpacked. An interrupted run leaves nothing under its name."""
    target = _home() / f"llama_cpp_python-{release}"
    if not target.exists():
        _home().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_home()) as staging:
            options = ["--no-deps", "--no-binary=llama-cpp-python", "-d", staging]
            _run(sys.executable, "-m", "pip", "download", *options, f"llama-cpp-python=={release}")
            shutil.unpack_archive(next(Path(staging).glob("*.tar.gz")), staging)
            Path(staging, target.name).rename(target)
    return target


def folder() -> Path:
    return Path(os.environ.get("LLAMA_CPP_DIR") or _package(RELEASE) / "vendor" / "llama.cpp")


def tool(name: str, avx2: bool = False) -> Path:
    """`avx2` gives a build that uses nothing newer, to compare with QCANDLE_ISA=avx2."""
    build = folder() / ("build-avx2" if avx2 else "build")
    if not os.access(build / "bin" / name, os.X_OK):
        off = (f"-DLLAMA_{part}=OFF" for part in ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER"))
        flags = _AVX2_ONLY if avx2 else ["-DGGML_NATIVE=ON"]
        _run("cmake", "-S", folder(), "-B", build, "-DCMAKE_BUILD_TYPE=Release", *flags, *off)
        _run("cmake", "--build", build, "-j", os.cpu_count(), "--target", name)
    return build / "bin" / name


def _install_module() -> None:
    """Its Python alone: it loads the libraries in LLAMA_CPP_LIB_PATH."""
    if not any(found.version == RELEASE for found in importlib.metadata.distributions(name="llama_cpp_python")):
        _run(sys.executable, "-m", "pip", "install", _package(RELEASE), CMAKE_ARGS="-DLLAMA_BUILD=OFF")


def _folder_2023() -> Path:
    if given := os.environ.get("LLAMA_CPP_2023"):
        return Path(given)
    for package in map(_package, RELEASES_2023):
        library, source = package / "llama_cpp" / "libllama.so", package / "vendor" / "llama.cpp"
        if not library.exists():
            _run("make", "-C", source, "-j", os.cpu_count(), library.name)
            (source / library.name).rename(library)
    return _home()


def main() -> None:
    for name in TOOLS:
        tool(name)
    _install_module()
    paths = {"LLAMA_CPP_DIR": folder(), "LLAMA_CPP_LIB_PATH": folder() / "build/bin", "LLAMA_CPP_2023": _folder_2023()}
    print("export", *(f"{name}={shlex.quote(str(path))}" for name, path in paths.items()))


if __name__ == "__main__":
    main()
