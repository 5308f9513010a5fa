"""Loads and stores of a vector's lanes, wherever in memory they lie."""

from typing import NamedTuple

from anfold._core.backends.cpu.builder import Like, Register, Type
from anfold._core.backends.cpu.elements import gathered


class Lanes(NamedTuple):
    """The `width` columns from `first`. At the end of a row only `present` of them exist, those in `mask`."""

    first: Register
    width: int
    present: Register | None = None
    mask: Register | None = None


class Place(NamedTuple):
    """Lane n is at `address`, plus n times `stride`, plus lane n of `jump`. Without either, the lanes are adjacent."""

    address: Register
    element: Type
    stride: Register | None = None
    jump: Register | None = None

    def of_lane(self, lane: Like) -> Register:
        address = self.address.at(self.element, lane if self.stride is None else self.stride * lane)
        return address if self.jump is None else address.at(self.element, self.jump.lane(lane))

    @property
    def is_adjacent(self) -> bool:
        return self.stride is None and self.jump is None


def load(place: Place, lanes: Lanes) -> Register:
    function, type = place.address.function, place.element.times(lanes.width)
    if place.is_adjacent and (lanes.mask is None or place.element.bits >= 32):  # narrower loads cannot be masked
        return place.address.load(type, lanes.mask)
    if lanes.present is None:
        return gathered([place.of_lane(lane).load(place.element) for lane in range(lanes.width)])
    staged = function.reserve(type)
    staged.store(function.constant(type, 0))
    with function.loop(0, lanes.present, at_least_once=True) as lane:
        staged.at(place.element, lane).store(place.of_lane(lane).load(place.element))
    return staged.load(type)


def store(place: Place, lanes: Lanes, value: Register) -> None:
    value = value.spread(lanes.width)
    if place.is_adjacent:
        place.address.store(value) if lanes.present is None else place.address.store_first(lanes.present, value)
    elif lanes.present is None:
        for number in range(lanes.width):
            place.of_lane(number).store(value.lane(number))
    else:
        with value.function.loop(0, lanes.present, at_least_once=True) as lane:
            place.of_lane(lane).store(value.lane(lane))
