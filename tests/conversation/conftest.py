import contextlib

import pytest

from tests.support.puppet import Puppet, markers, published_source


@pytest.fixture
def puppet(tmp_path_factory):
    with contextlib.ExitStack() as models:

        def make(template="chatml", control=("<|im_start|>",), **options):
            made = Puppet(tmp_path_factory.mktemp("puppet"), template, control, **options)
            models.enter_context(made.model)
            return made

        yield make


@pytest.fixture
def published(puppet):
    """A puppet with one of llama.cpp's templates. `text` has any markers that the template does not spell."""
    return lambda name, text="", **options: puppet(
        source := published_source(name), **markers(source + text), **options
    )
