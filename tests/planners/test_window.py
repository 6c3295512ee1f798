import math

import pytest

from vmplan import InputError, Window


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"count": 0}, "count must be at least 1, not 0"),
        ({"count": 2.5}, "count must be a whole number, not 2.5"),
        ({"age": -1}, "age must be zero or more, not -1"),
        ({"age": math.nan}, "age must be a number, not NaN"),
        ({"retry": 0}, "retry must be above zero, not 0"),
        ({"retry": "60"}, "retry must be a number, not '60'"),
    ],
)
def test_a_bad_window_names_the_field_and_the_cause(fields, message):
    with pytest.raises(InputError, match=message):
        Window(**fields)
