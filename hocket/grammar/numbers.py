"""Restates a schema's numbers in the forms that llguidance gets right.

It turns a range into a regex over digits, and is sound only for inclusive bounds: `0` and `-0` slip
through exclusive ones, and so does 0.99999999999999999, which every JSON parser reads as 1.
"""

import math
from decimal import Decimal
from fractions import Fraction
from typing import Any

_EXACT = 2**53 - 1  # llguidance reads numbers as doubles
_TINY = 1e-60  # A range's regex nests once for each decimal, and its depth is limited.
_SHORT_DECIMALS = 4
# llguidance keeps a remainder in 32 bits, which hold a step of this many decimals and units.
_STEP_DECIMALS = 8
_STEP_UNITS = 3 * 10**8
_LISTED_MULTIPLES = 256
_SIDES = {-1: ("minimum", "exclusiveMinimum"), 1: ("maximum", "exclusiveMaximum")}
NUMBER_KEYWORDS = {"const", "enum", "multipleOf", *_SIDES[-1], *_SIDES[1]}
_COMBINING = {"$ref", "allOf", "anyOf", "const", "enum"}


def mend_numbers(schema: dict[str, Any]) -> list[float] | None:
    """In place. Returns a list if the numbers must also be limited to those."""
    if schema.keys().isdisjoint(NUMBER_KEYWORDS):
        return None
    for name in schema.keys() & {"const", "enum"}:
        schema[name] = _constant(schema[name])
    low = _take_bound(schema, -1)
    high = _take_bound(schema, 1)
    listed = _mend_step(schema, low, high)
    if isinstance(schema.get("multipleOf"), float):
        # Beyond 15 digits, the double that a parser makes of a multiple need not be one.
        limit = 10 ** (15 - _decimals(schema["multipleOf"]))
        if low < limit and high > -limit:
            low = max(low, -limit)
            high = min(high, limit)
    if low <= high and (0 < low <= high < _TINY or -_TINY < low <= high < 0):
        return _constant([low, high] if listed is None else listed)
    if low == high and isinstance(low, float):
        schema["minimum"] = _constant(low)
        schema["maximum"] = schema["minimum"]
        return listed
    for side, bound in (-1, low), (1, high):
        if math.isfinite(bound):
            schema[_SIDES[side][0]] = _readable_bound(bound, side)
    if listed is None and schema.get("type") != "integer" and not schema.keys() & _COMBINING:
        # Under a maximum of 0.25, llguidance allows 0.20 but not 0.2.
        short = _shortened(high) + [-number for number in _shortened(-low)]
        if short:
            schema["anyOf"] = [True, {"enum": short}]
    return listed


def _take_bound(schema: dict[str, Any], side: int) -> float:
    """Removes the bounds of one side, and returns the outermost number that they allow."""
    inclusive, exclusive = _SIDES[side]
    outermost = math.inf
    for name in inclusive, exclusive:
        if name not in schema:
            continue
        bound = schema.pop(name) * side  # From here on, it is an upper bound.
        if isinstance(bound, float) and math.isnan(bound):
            raise ValueError(f"{name} is not a number")
        if bound > _EXACT:  # Such as the whole range of an int64.
            bound = _EXACT
        elif bound < -_EXACT:  # Both its double and that double's digits may be rounded outwards.
            bound = max(bound, -1e300) * (1 + 2**-50)
        elif name == exclusive:
            bound = math.nextafter(bound, -math.inf)
        outermost = min(outermost, bound)
    return outermost * side or 0  # Never a negative zero.


def _readable_bound(bound: float, side: int) -> float:
    """The nearest number on the inside that llguidance can take as a bound."""
    if 0 < abs(bound) < _TINY:
        bound = 0 if bound * side > 0 else math.copysign(_TINY, bound)
    while (spelled := _spell(bound)) is None:
        bound = math.nextafter(bound, -side * math.inf)
    return spelled


def _shortened(bound: float) -> list[float]:
    """0.2 and 0.25 for 0.256."""
    if not 0 < bound < _EXACT:
        return []
    whole, _, decimals = f"{Decimal(repr(bound)):f}".partition(".")
    lengths = range(1, min(len(decimals), _SHORT_DECIMALS + 1))
    return [float(f"{whole}.{decimals[:n]}") for n in lengths if decimals[n - 1] != "0"]


def _decimals(number: float) -> int:
    return max(0, -int(Decimal(repr(number)).normalize().as_tuple().exponent))


def _mend_step(schema: dict[str, Any], low: float, high: float) -> list[float] | None:
    """Where remainders would overflow, takes a coarser `multipleOf` or lists the multiples."""
    given = schema.get("multipleOf")
    if given is None:
        return None
    if not 0 < given <= _EXACT:
        raise ValueError("multipleOf must be above 0 and below 2**53")
    step = Fraction(repr(given))
    decimals = _decimals(given)
    if decimals <= _STEP_DECIMALS and step * 10**decimals <= _STEP_UNITS:
        return None
    first = math.ceil(Fraction(repr(max(low, -_EXACT))) / step)
    last = math.floor(Fraction(repr(min(high, _EXACT))) / step)
    unit = Fraction(1, 10**_STEP_DECIMALS)
    coarse = (step / unit).numerator * unit
    many = (last - first) * step >= _LISTED_MULTIPLES * coarse
    if decimals > _STEP_DECIMALS and coarse / unit <= _STEP_UNITS and many:
        schema["multipleOf"] = float(coarse)
        return None
    del schema["multipleOf"]
    start = max(first, min(-_LISTED_MULTIPLES // 2, last + 1 - _LISTED_MULTIPLES))
    counts = range(start, min(last + 1, start + _LISTED_MULTIPLES))
    return _constant([float(count * step) for count in counts])


def _constant(value: Any) -> Any:
    """The value of a `const` or an `enum`, with each number as llguidance needs it."""
    if isinstance(value, list):
        return [_constant(item) for item in value]
    if isinstance(value, dict):
        return {name: _constant(item) for name, item in value.items()}
    if isinstance(value, int) and abs(value) > _EXACT:
        raise ValueError("integers in const and enum must be below 2**53")
    if not isinstance(value, float):
        return value
    if not math.isfinite(value) or (spelled := _spell(value)) is None:
        raise ValueError(f"the number {value!r} cannot be matched exactly; give it fewer digits")
    return spelled


class Spelled(float):
    """A number that must be written as `text`."""

    text: str


def _spell(number: float) -> float | None:
    """llguidance's JSON parser scales the digits by a power of ten, and so rounds twice.

    One long number in twelve comes out as its neighbour. This looks for digits that come out right.
    """
    if isinstance(number, int) or (abs(number) < 1e15 and round(number, 0) == number):
        return number
    size = abs(number)
    shortest = Decimal(repr(size))
    exponent = int(shortest.as_tuple().exponent)
    if _parsed(int(shortest.scaleb(-exponent)), exponent) == size:
        return number
    for digits in range(16, 20):
        exponent = shortest.adjusted() + 1 - digits
        nearest = float(Fraction(size) / Fraction(10) ** exponent)
        for scaled in nearest, math.nextafter(nearest, 0), math.nextafter(nearest, math.inf):
            if _parsed(round(scaled), exponent) == size:
                spelled = Spelled(number)
                spelled.text = f"{round(math.copysign(scaled, number))}e{exponent}"
                return spelled
    return None


def _parsed(digits: int, exponent: int) -> float:
    if exponent < -308:
        return float(digits) / 1e308 / float(f"1e{-exponent - 308}")
    scale = float(f"1e{abs(exponent)}")
    return float(digits) * scale if exponent >= 0 else float(digits) / scale
