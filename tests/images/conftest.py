import contextlib
import functools

import pytest

from qcandle.api.loaded import load_model
from tests.support import towers


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the tiny checkpoint of a family, by name."""
    for module in ("PIL", "transformers"):
        pytest.importorskip(module)
    return functools.cache(lambda name: towers.Checkpoint(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def load(checkpoint):
    """Loads a family's tiny model in F32, or a file."""
    with contextlib.ExitStack() as stack:

        def load(name, device="cpu", **options):
            source = f"{checkpoint(name).folder}:F32" if name in towers.FAMILIES else name
            return stack.enter_context(load_model(source, device, 2, **options))

        yield load
