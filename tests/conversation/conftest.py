import contextlib

import pytest

from tests.support.puppet import Puppet


@pytest.fixture
def puppet(tmp_path_factory):
    with contextlib.ExitStack() as models:

        def make(template="chatml", control=("<|im_start|>",), **options):
            made = Puppet(tmp_path_factory.mktemp("puppet"), template, control, **options)
            models.enter_context(made.model)
            return made

        yield make
