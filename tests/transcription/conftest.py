import shutil

import pytest

import qcandle
from qcandle.loaders.locate import locate
from tests.support import speech


@pytest.fixture(scope="session")
def checkpoint():
    return locate("openai/whisper-tiny")[0]


@pytest.fixture(scope="session")
def gguf(checkpoint, tmp_path_factory):
    return qcandle.convert(checkpoint, tmp_path_factory.mktemp("whisper") / "tiny.gguf", "Q8_0")


@pytest.fixture(scope="session")
def model(gguf):
    with qcandle.load(gguf) as model:
        yield model


@pytest.fixture(scope="session")
def spoken():
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")
    return speech.spoken


@pytest.fixture(scope="session")
def greeting(spoken):
    return spoken(speech.GREETING)
