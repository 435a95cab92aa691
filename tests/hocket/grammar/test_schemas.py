"""Whatever a schema's grammar lets a model finish is valid, and valid values can be written."""

import calendar
import json
from pathlib import Path
from random import Random
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, BaseModel, Field, TypeAdapter

from hocket.chat.tools import ChatOptions
from hocket.grammar.demand import read_demand
from hocket.runtime.errors import InvalidRequestError
from tests.support.schemas import (
    FORMATS,
    SMALL,
    accepts,
    faults,
    matcher_for,
    random_logic,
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


def plain_schemas(random):
    shared = random_range(random)
    return [shared, random_schema(random) | {"$defs": {"shared": shared}}]


def logical_schemas(random):
    shared = {"properties": {"a": {"$ref": "#/$defs/shared"}, "b": random.choice(SMALL)}}
    schemas = [random_logic(random, depth) | {"$defs": {"shared": shared}} for depth in (1, 1, 2)]
    draft = random.choice([4, 7])
    schemas[0]["$schema"] = f"http://json-schema.org/draft-0{draft}/schema#"
    return schemas


@pytest.mark.parametrize(("make", "least"), [(plain_schemas, 7), (logical_schemas, 6)])
@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 1500), marks=pytest.mark.exhaustive)]
)
def test_replies_fit_random_schemas(make, least, seeds):
    finished = 0
    for seed in seeds:
        random = Random(seed)
        finished += sum(valid_replies(schema, random) for schema in make(random))
    assert finished > least * len(seeds)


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
    *(({"type": "string", "format": name}, ['""', '"a b"'], ["1"]) for name in ("path", "binary")),
    ({"format": "uri-reference"}, ['"../a?b#c"', '"http://a:1/b"', '"urn:a"'], ['"a b"', '":"']),
    ({"format": "regex"}, [r'"^(a|[0-9.]+)\\d{2}$"'], ['"("', '"*"', '"[z-a]"']),
    ({"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ['"-1.5"', '".5"'], ['"-."', '""']),
    ({"propertyNames": {"type": "string"}}, ['{"": 1, "b": 2}'], []),
    ({"propertyNames": {"enum": ["a", "b"]}}, ['{"a": 1, "b": 2}', "{}"], ['{"c": 1}']),
    ({"propertyNames": {"maxLength": 1}}, ['{"a": 1}'], ['{"ab": 1}']),
    (
        {"properties": {"a": {}, "b": {}}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        ['{"a": 1}', '{"b": 1}'],
        ["{}", '{"a": 1, "b": 1}', "1"],
    ),
    ({"oneOf": [{"minimum": 2}, {"maximum": 3}]}, ["1", "3.5"], ["2", "2.5", "3", "null"]),
    ({"oneOf": [{"type": "string"}, {"enum": ["ab", 1]}]}, ['"a"', '"abc"', "1"], ['"ab"']),
    (
        {"type": "string", "oneOf": [{"pattern": "^#"}, {"enum": ["#a", "b"]}, {"pattern": "^c"}]},
        ['"#b"', '"b"', '"c"'],
        ['"#a"', '"d"'],
    ),
    (
        {"type": "integer", "not": {"enum": [0, *range(2, 30, 2)]}},
        ["-1", "1", "30"],
        ["0", "2", "-0"],
    ),
    (
        {
            "properties": {"a": {"type": "boolean"}, "b": {"type": "null"}},
            "if": {"properties": {"a": {"const": True}}},
            "then": {"required": ["b"]},
        },
        ['{"a": true, "b": null}', '{"a": false}'],
        ['{"a": true}', "{}"],
    ),
    ({"dependencies": {"a": ["b"]}}, ["{}", '{"b": 1}', '{"a": 1, "b": 1}'], ['{"a": 1}']),
    ({"items": {"enum": [1, 1.0, 2]}, "uniqueItems": True}, ["[]", "[2, 1]"], ["[1, 1]"]),
    ({"items": {"enum": list(range(6))}, "uniqueItems": True}, ["[0, 4, 5]"], ["[4, 4]"]),
    (
        {"$schema": "http://json-schema.org/draft-07/schema#", "unevaluatedProperties": False},
        ['{"a": 1}'],
        [],
    ),
    ({"contains": {"const": 1}}, ["[1]", "[1, 2]"], ["[]", "[2]"]),
    ({"properties": {"a": {}, "b": {}}, "minProperties": 1}, ['{"b": 1}'], ["{}"]),
    (
        {"type": "object", "properties": {"a": {"$ref": "#", "required": ["b"]}, "b": {}}},
        ['{"a": {"a": {"b": 1}, "b": 1}}'],
        ['{"a": {"a": {}, "b": 1}}'],
    ),
    (
        {
            "$id": "https://example.com/a/root",
            "items": {"$ref": "inner#point"},
            "$defs": {"a": {"$id": "inner", "$defs": {"b": {"$anchor": "point", "const": 1}}}},
        },
        ["[1]"],
        ["[2]"],
    ),
]


@pytest.mark.parametrize(("schema", "valid", "invalid"), CASES)
def test_the_edges_of_a_schema(schema, valid, invalid):
    start = matcher(schema)
    assert [text for text in valid + invalid if accepts(start, text)] == valid


def test_an_llguidance_that_always_allows_escapes_gets_no_undeclared_key(monkeypatch):
    monkeypatch.setattr("hocket.grammar.schemas._ALWAYS_ESCAPES", True)
    monkeypatch.setattr("hocket.grammar.schemas._SHORT_ESCAPES", {})
    start = matcher({"properties": {"a": {"type": "null"}}})
    assert accepts(start, '{"a": null}')
    assert not accepts(start, r'{"\u0061": 1}')


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"
    id: UUID4
    file: Path
    sides: set[Literal["left", "right"]]


class Branch(BaseModel):
    kind: Literal["branch"] = "branch"
    child: "Tree"


Tree = Annotated[Leaf | Branch, Field(discriminator="kind")]


def test_pydantic_reads_the_replies_to_its_recursive_union():
    adapter = TypeAdapter(Tree)
    start = matcher(adapter.json_schema())
    random = Random(0)
    texts = filter(None, (walk(start, random, 600) for _ in range(20)))
    assert {type(adapter.validate_json(text)) for text in texts} == {Leaf, Branch}


def test_a_union_with_tags_may_be_long():
    cases = [
        {"type": "object", "properties": {"tag": {"const": tag}}, "required": ["tag"]}
        for tag in range(1000)
    ]
    assert accepts(matcher({"oneOf": cases}), '{"tag": 999}')


@pytest.mark.parametrize(
    ("part", "advice"),
    [
        ({"items": {"type": "string"}, "uniqueItems": True}, "uniqueItems .* leave it out"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf .* use anyOf"),
        ({"type": "string", "not": {"pattern": "a"}}, "not .* list what is allowed"),
        ({"unevaluatedProperties": False}, "unevaluatedProperties .* use additionalProperties"),
        ({"minLength": "1"}, "minLength has a value of the wrong type"),
    ],
)
def test_a_refusal_says_where_and_what_to_do(part, advice):
    with pytest.raises(InvalidRequestError, match=f"^json_schema: at '#/properties/a', {advice}"):
        matcher({"properties": {"a": part}})


def test_a_long_number_in_an_enum_is_matched_exactly():
    random = Random(0)
    numbers = [random.uniform(-1, 1) for _ in range(60)]
    start = matcher({"enum": numbers})
    assert all(accepts(start, json.dumps(number)) for number in numbers)


def doubling(keyword):
    defs = {str(i): {keyword: [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(40)}
    return {"not": {"$ref": "#/$defs/0"}, "$defs": defs | {"40": {"minimum": 1}}}


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"prefixItems": [{"multipleOf": 10**9 + i} for i in range(10_000)]}, "multipleOf"),
        (doubling("allOf"), "too intricate"),
        ({"oneOf": [{"$ref": "#"}, {}]}, "recursion"),
        *(
            pytest.param(schema, "too intricate", marks=pytest.mark.exhaustive)
            for schema in (
                doubling("oneOf"),
                {"oneOf": [{"required": [str(i)]} for i in range(5000)]},
                {"type": "string", "oneOf": [{"pattern": f"^{i}$"} for i in range(5000)]},
                {
                    "prefixItems": [
                        {"oneOf": [{"pattern": f"^(?i){i}" + r"\p{Any}" * 25}, {"pattern": "^y"}]}
                        | {"type": "string"}
                        for i in range(100)
                    ]
                },
                {"prefixItems": [{"items": {"enum": [*"abcd"]}, "uniqueItems": True}] * 5000},
            )
        ),
    ],
)
def test_a_schema_cannot_make_its_mending_endless(schema, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        matcher(schema)
