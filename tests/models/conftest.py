import functools

import pytest

from tests.support import variants


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """From a variant's name to its folder and transformers' logits. Tests must not change the folder."""
    return functools.partial(variants.checkpoint, tmp_path_factory.mktemp("variants"))
