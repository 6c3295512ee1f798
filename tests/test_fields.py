import inspect
from collections.abc import Collection, Mapping
from typing import Annotated

import attrs
import pytest

from vmplan import Group, InputError, fields
from vmplan.fields import Label, PositiveInt, either


@attrs.frozen(field_transformer=fields.checked("rack {self.id}"))
class Rack:
    id: Annotated[str, Label("a rack's id")]
    slots: PositiveInt | None = None
    tags: Collection[str] = ()
    watts: Mapping[str, float] = attrs.Factory(dict)
    groups: Collection[Group] = ()
    cooled: bool = False
    side: Annotated[str, either("left", "right")] = "left"


def test_values_are_kept_as_normalised_copies():
    watts = {"a": 1.5}
    rack = Rack("r1", tags=["x", "y", "x"], watts=watts, groups=[Group("g")], side=" RIGHT")
    watts.clear()
    assert attrs.astuple(rack, recurse=False)[2:5] == (("x", "y"), {"a": 1.5}, (Group("g"),))
    assert rack.side == "right"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"id": " ", "slots": 0}, "a rack's id must not be empty"),
        ({"slots": 0}, "rack r1: slots must be at least 1, not 0"),
        ({"id": "{r}", "tags": "ssd"}, "rack {r}: tags must be a list, not 'ssd'"),
        ({"watts": {"a": -1}}, "rack r1: watts.a must be zero or more, not -1"),
        ({"groups": ["g"]}, "rack r1: groups[0] must be of type Group, not 'g'"),
        ({"cooled": 0}, "rack r1: cooled must be of type bool, not 0"),
        ({"side": None}, "rack r1: side must be left or right, not None"),
    ],
)
def test_a_message_names_the_object_the_field_and_the_cause(given, message):
    with pytest.raises(InputError) as caught:
        Rack(**{"id": "r1", **given})
    assert str(caught.value) == message


def test_the_signature_shows_plain_types():
    parameters = inspect.signature(Rack).parameters
    assert (parameters["id"].annotation, parameters["slots"].annotation) == (str, int | None)


def test_a_field_cannot_go_unchecked():
    with pytest.raises(TypeError, match="no usual check"):
        attrs.make_class(
            "Odd", {"raw": attrs.field(type=bytes)}, field_transformer=fields.checked()
        )
