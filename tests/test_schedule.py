import pytest

import tilewright as tw
from tilewright.core.errors import Location
from tilewright.core.schedule import Schedule

HERE = Location("author.py", 7)


def test_a_schedule_prints_as_the_keywords_that_make_it():
    schedule = Schedule.parse({"stages": 3, "m": 128, "prepass": ["a"], "swap": False, "k": 64}, HERE)
    assert (schedule.tiles, schedule.prepass, schedule.warps) == ({"m": 128, "k": 64}, ("a",), None)
    assert Schedule.parse(eval(f"dict({schedule})"), HERE) == schedule


def test_the_order_of_keywords_means_nothing_and_their_values_do():
    spellings = {"m": 64, "n": 128}, {"n": 128, "m": 64}, {"m": 128, "n": 64}, {"m": 64, "n": 128, "prepass": ()}
    assert len({Schedule.parse(choices, HERE) for choices in spellings}) == 3


@pytest.mark.parametrize(
    ("name", "value"),
    [("m", 0), ("m", -64), ("m", 64.0), ("m", True), ("stages", "4"), ("swap", 1), ("prepass", "a"), ("prepass", [0])],
)
def test_a_malformed_choice_is_named(name, value):
    with pytest.raises(tw.ScheduleError) as caught:
        Schedule.parse({name: value}, HERE)
    assert f"{name}={value!r}" in caught.value.fact
    assert caught.value.location == HERE and caught.value.remedy
