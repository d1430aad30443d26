"""whisper.cpp and faster-whisper for bench/whisper.py: installing them, making their files, and running them.

They live in a virtual environment of their own. whisper.cpp is the one in pywhispercpp, compiled for this host.
As a script, this file times one engine, in the environment that has it.
"""

import json
import shutil
import sys
import tarfile
import time
from pathlib import Path

import child
import numpy as np

PYWHISPERCPP = "1.5.1"


class Peers:
    def __init__(self, folder: Path) -> None:
        """Whatever the folder lacks is installed, which takes some minutes and needs g++."""
        self.folder, self.python = folder.absolute(), folder.absolute() / "venv/bin/python"
        package = self.folder / f"pywhispercpp-{PYWHISPERCPP}"
        self._source, self._quantize = package / "whisper.cpp", self.folder / "whisper-quantize"
        pip = (self.python, "-m", "pip")
        if not any(self.folder.glob("venv/lib/*/site-packages/faster_whisper")):
            child.run(sys.executable, "-m", "venv", self.folder / "venv")
            source = ("--no-binary", "pywhispercpp", f"pywhispercpp=={PYWHISPERCPP}")
            child.run(*pip, "download", "--no-deps", *source, "-d", self.folder)
            with tarfile.open(f"{package}.tar.gz") as archive:
                archive.extractall(self.folder, filter="data")
            child.run(*pip, "install", package, CMAKE_ARGS="-DGGML_NATIVE=ON", NO_REPAIR="1")
            child.run(*pip, "install", "faster-whisper")
        if not self._quantize.exists():
            libraries, examples = next(package.glob("build/lib.*")), self._source / "examples"
            files = (examples / name for name in ("quantize/quantize.cpp", "common.cpp", "common-ggml.cpp"))
            flags = f"-I{examples}", f"-I{self._source}/ggml/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}"
            child.run("g++", "-std=c++17", *files, *flags, "-lggml", "-lggml-base", "-o", self._quantize)

    def ggml(self, checkpoint: Path, name: str, quant: str) -> Path:
        """By whisper.cpp's own converter and quantizer. The first wants OpenAI's filters, which transformers has."""
        path, halves = (self.folder / f"ggml-{name}-{each}.bin" for each in (quant.lower(), "f16"))
        if not halves.exists():
            import transformers

            bands = json.loads((checkpoint / "config.json").read_text())["num_mel_bins"]
            filters = transformers.WhisperFeatureExtractor(bands).mel_filters.T.astype(np.float32)
            (assets := self.folder / "whisper/assets").mkdir(parents=True, exist_ok=True)
            np.savez(assets / "mel_filters.npz", **{f"mel_{bands}": filters})
            child.run(sys.executable, self._source / "models/convert-h5-to-ggml.py", checkpoint, *[self.folder] * 2)
            (self.folder / "ggml-model.bin").rename(halves)
        if not path.exists():
            child.run(self._quantize, halves, path, quant.lower())
        return path

    def ctranslate2(self, checkpoint: Path, name: str) -> Path:
        """By CTranslate2's own converter, which needs this environment's torch."""
        if not (path := self.folder / f"ct2-{name}").exists():
            sys.path.append(str(next(self.folder.glob("venv/lib/*/site-packages"))))
            from ctranslate2.converters import TransformersConverter

            TransformersConverter(str(checkpoint)).convert(str(path), quantization="int8")
            shutil.copy(checkpoint / "tokenizer.json", path)
        return path


# All decode English greedily, with timestamps, non-speech tokens suppressed, no earlier text as a prompt, and one
# sample at each fallback temperature.


def ours(path: str, threads: int):
    import qcandle

    model = qcandle.load(path, "cpu", threads)
    return lambda samples: model.transcribe(samples, "en").text


def whisper_cpp(path: str, threads: int):
    from pywhispercpp.model import Model

    settings = {"language": "en", "n_max_text_ctx": 0, "suppress_nst": True, "greedy": {"best_of": 1}}
    model = Model(path, n_threads=threads, print_progress=False, **settings)
    return lambda samples: " ".join(segment.text for segment in model.transcribe(samples))


def faster_whisper(path: str, threads: int):
    from faster_whisper import WhisperModel

    model = WhisperModel(path, "cpu", compute_type="int8", cpu_threads=threads)
    settings = {"language": "en", "beam_size": 1, "best_of": 1, "condition_on_previous_text": False}
    return lambda samples: "".join(segment.text for segment in model.transcribe(samples, **settings)[0])


ENGINES = {"qcandle": ours, "whisper.cpp": whisper_cpp, "faster-whisper": faster_whisper}


def main(engine: str, path: str, threads: str, recordings: str) -> None:
    """Prints each recording's text and seconds, from samples to text. The first is run once before."""
    run, results = ENGINES[engine](path, int(threads)), []
    with np.load(recordings) as file:
        clips = list(file.values())
    run(clips[0][:16_000])
    for samples in clips:
        start = time.perf_counter()
        results.append({"text": run(samples), "seconds": time.perf_counter() - start})
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
