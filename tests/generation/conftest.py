import contextlib
import itertools

import pytest

import qcandle
from tests.support.scripted import random_model, scripted_model


@pytest.fixture
def load():
    """`qcandle.load` on the CPU, closed after the test. It speculates only if asked, so steps can be counted."""
    with contextlib.ExitStack() as models:
        yield lambda path, speculation=False, **options: models.enter_context(
            qcandle.load(path, "cpu", threads=1, speculation=speculation, **options)
        )


@pytest.fixture
def scripted(tmp_path, load):
    paths = (tmp_path / f"{number}.gguf" for number in itertools.count())
    return lambda pieces, **script: load(scripted_model(next(paths), pieces, **script))


@pytest.fixture(scope="session")
def random_path(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("random") / "random.gguf")


@pytest.fixture
def model(load, random_path):
    return load(random_path)
