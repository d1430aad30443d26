import pytest

from qcandle.calibration import workers


@pytest.fixture
def pool():
    with workers.start(2) as pool:
        yield pool
