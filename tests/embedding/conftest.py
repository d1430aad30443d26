import pytest

import qcandle
from qcandle.loaders.locate import locate


@pytest.fixture(scope="session")
def folder():
    return locate("sentence-transformers/all-MiniLM-L6-v2")[0]


@pytest.fixture(scope="session")
def path(folder, tmp_path_factory):
    return qcandle.convert(folder, tmp_path_factory.mktemp("minilm") / "minilm.gguf", "Q8_0")


@pytest.fixture(scope="module")
def model(path):
    with qcandle.load(path, "cpu", threads=2) as model:
        yield model


@pytest.fixture(scope="session")
def reranker_folder():
    return locate("cross-encoder/ms-marco-MiniLM-L6-v2")[0]


@pytest.fixture(scope="session")
def reranker_path(reranker_folder, tmp_path_factory):
    return qcandle.convert(reranker_folder, tmp_path_factory.mktemp("reranker") / "reranker.gguf", "Q8_0")


@pytest.fixture(scope="module")
def reranker(reranker_path):
    with qcandle.load(reranker_path, "cpu", threads=2) as model:
        yield model
