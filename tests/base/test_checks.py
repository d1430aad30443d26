import numpy as np
import pytest

from qcandle.base.checks import checked_number
from qcandle.base.errors import SettingError


@pytest.mark.parametrize(("value", "kind"), [(1, int), (np.int8(9), int), (9, float), (np.float32(1.5), float)])
def test_a_number_in_range_becomes_the_plain_type(value, kind):
    result = checked_number("size", value, kind, 1, 9)
    assert (result, type(result)) == (value, kind)


@pytest.mark.parametrize("value", [0, 10, 10**400, float("nan"), True, "2", None, [2]])
@pytest.mark.parametrize("kind", [int, float])
def test_anything_else_is_refused_with_its_name_and_range(value, kind):
    with pytest.raises(SettingError, match=r"size must be .* from 1 to 9, not "):
        checked_number("size", value, kind, 1, 9)


def test_none_passes_only_where_it_is_optional():
    assert checked_number("size", None, int, 1, optional=True) is None
    with pytest.raises(SettingError, match="an integer of at least 1"):
        checked_number("size", 1.5, int, 1, optional=True)
