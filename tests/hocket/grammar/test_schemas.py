"""Whatever a schema's grammar lets a model finish is valid, and valid values can be written."""

import calendar
import json
from random import Random

import pytest

from hocket.chat.tools import ChatOptions
from hocket.grammar.demand import read_demand
from hocket.runtime.errors import InvalidRequestError
from tests.support.schemas import (
    FORMATS,
    accepts,
    faults,
    matcher_for,
    random_range,
    random_schema,
    walk,
)


def matcher(schema):
    return matcher_for("start: " + read_demand({"json_schema": schema}, ChatOptions()).answer)


def valid_replies(schema, random, count=5):
    """How many walks finished. None does if the schema is refused."""
    try:
        start = matcher(schema)
    except InvalidRequestError:
        return 0
    start.compute_bitmask()
    texts = [] if start.is_error() else filter(None, (walk(start, random) for _ in range(count)))
    finished = 0
    for text in texts:
        assert not faults(schema, text), (schema, text)
        finished += 1
    return finished


@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 1500), marks=pytest.mark.exhaustive)]
)
def test_replies_fit_random_schemas(seeds):
    finished = 0
    for seed in seeds:
        random = Random(seed)
        shared = random_range(random)
        finished += valid_replies(shared, random)
        finished += valid_replies(random_schema(random) | {"$defs": {"shared": shared}}, random)
    assert finished > 7 * len(seeds)


@pytest.mark.parametrize("name", FORMATS)
def test_replies_fit_each_format(name):
    assert valid_replies({"type": "string", "format": name}, Random(0), 20) >= 5


def test_a_date_is_any_day_of_the_calendar_and_no_other():
    start = matcher({"type": "string", "format": "date"})
    for year in 0, 1, 4, 400, 1900, 2000, 2023, 2024, 2096, 2100, 9999:
        for month in range(1, 13):
            days = calendar.monthrange(year, month)[1] if year else 0
            for day in 0, 1, 19, 28, 29, 30, 31, 32:
                assert accepts(start, f'"{year:04}-{month:02}-{day:02}"') == (1 <= day <= days)


NINES = "9" * 20
CASES = [
    (
        {"exclusiveMinimum": 0, "maximum": 0.5},
        ["0.5", "0.1", "0.000000000000000000001"],
        ["0", "0.0", "-0", "0.51"],
    ),
    ({"minimum": -0.5, "exclusiveMaximum": 0}, ["-0.5", "-0.01"], ["-0", "0", "-0.0"]),
    ({"exclusiveMaximum": 1}, ["0", "0.9", "0.99", "0.95", "-7"], ["1", f"0.{NINES}"]),
    ({"minimum": 1, "exclusiveMinimum": True, "maximum": 1.5}, ["1.1"], ["1", f"1.{'0' * 20}1"]),
    ({"minimum": 0.1, "maximum": 0.25}, ["0.1", "0.2", "0.25"], ["0", "0.3"]),
    ({"minimum": 5e-324, "maximum": 1e308}, ["0.001", "12345"], ["0"]),
    ({"type": "integer", "exclusiveMinimum": 10**16}, [str(2 * 10**16)], [str(10**16)]),
    ({"allOf": [{"exclusiveMinimum": 2}, {"maximum": 2.5}]}, ["2.5"], ["2"]),
    ({"type": "integer", "multipleOf": 10**9}, ["0", "5000000000"], ["4294967296"]),
    ({"multipleOf": 0.01, "minimum": 0}, ["0.07", "19.99"], ["0.001"]),
    ({"format": "time"}, ['"23:59:59Z"'], ['"12:00:60Z"']),
    (
        {"format": "date-time", "pattern": "^20"},
        ['"2024-02-29T00:00:00.5+01:00"'],
        ['"2023-02-29T00:00:00Z"', '"1999-01-01T00:00:00Z"'],
    ),
    ({"format": "hostname"}, ['"a.example"'], [f'"{"a." * 127}a"']),
    ({"pattern": r"^\W\D$"}, ['"-é"'], ['"é-"', '"-\u0663"']),
    ({"pattern": r"^[\w\W]$"}, ['"é"'], ['""']),
    ({"pattern": r"^[\x00-\x1f]$"}, [r'"\u0001"'], [r'"\""']),
    ({"properties": {"a": {"type": "null"}}}, ['{"a": null, "b": 1}'], [r'{"\u0061": 1}']),
    ({"properties": {"a": {"const": "\x01"}}}, [r'{"a": "\u0001"}'], [r'{"\u0061": 1}']),
    ({"patternProperties": {r"^\w+$": {"type": "null"}}}, ['{"a": null}'], ['{"é": 1}']),
    (
        {
            "allOf": [
                {"properties": {"a": {"pattern": r"^[\x00-\x7F]+[\x09\x20-\x7F]$"}}},
                {"properties": {"b": {"type": "null"}}, "required": ["b"]},
            ]
        },
        ['{"a": "x\\t", "b": null}'],
        ['{"a": "éx", "b": null}'],
    ),
    ({"prefixItems": [{"type": "null"}], "additionalItems": False}, ["[null]"], ["[1]"]),
    ({"items": [True], "allOf": [{}], "additionalItems": False}, ["[1]"], ["[1, 2]"]),
    (
        {"$ref": "#/models/default", "models": {"default": {"format": "date"}}},
        ['"2024-02-29"'],
        ['"2023-02-29"'],
    ),
]


@pytest.mark.parametrize(("schema", "valid", "invalid"), CASES)
def test_the_edges_of_a_schema(schema, valid, invalid):
    start = matcher(schema)
    assert [text for text in valid + invalid if accepts(start, text)] == valid


def test_a_long_number_in_an_enum_is_matched_exactly():
    random = Random(0)
    numbers = [random.uniform(-1, 1) for _ in range(60)]
    start = matcher({"enum": numbers})
    assert all(accepts(start, json.dumps(number)) for number in numbers)


def test_a_schema_cannot_make_its_mending_endless():
    schema = {"prefixItems": [{"multipleOf": 10**9 + index} for index in range(10_000)]}
    with pytest.raises(InvalidRequestError, match="multipleOf"):
        matcher(schema)
