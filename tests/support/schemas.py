"""Random schemas, and random walks through their grammars that need no model."""

import ipaddress
import json
import math
import re
from datetime import date, datetime, time
from fractions import Fraction
from functools import cache

import jsonschema
import numpy as np
from llguidance import LLMatcher, LLTokenizer
from referencing import Registry

BYTES = LLTokenizer("byte")
FORMATS = [
    *("date", "time", "date-time", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uuid", "uri"),
    *("json-pointer", "relative-json-pointer", "uri-reference", "uri-template", "regex", "iri"),
]
NUMBERS = [
    *(0, -0.0, 1, 2, 10, 99, 0.5, 0.25, 0.1, 0.105, 0.999, 1.5, 2.75, 100.01, 1 / 3, 0.1 + 0.2),
    *(1e-7, 1.5e-25, 1e-70, 5e-324, 1e15 + 0.5, 2**53, 10**17 + 1, 1e308, 0.9481133571243931),
]
STEPS = [1, 2, 3, 7, 3.0, 0.5, 0.25, 0.1, 0.01, 2.5, 1e-9, 2.5e-11, 10**9, 2**30]
PATTERNS = [
    *("^[a-c]{2,3}$", "a", '^[^"]{2}$', r"^\W\D$", r"^[^\w\s]$", r"^[^\W\d]{2}$", r"^\S\s.$"),
    *(r"^[\x00-\x20]$", r"^[^\x00-\x1f]{2}$", r"^\w+$", r"^x|y$", r"^[\\/\]]$", r"^\d{4}"),
]
KEYS = ["a", "b", "ab", "é", 'q"', "default", "x\n"]

SMALL = [
    *({"type": kind} for kind in ("integer", "number", "string", "boolean", ["null", "object"])),
    *({"const": value} for value in (1, True, "a", "ab", [], {"a": 1})),
    *({"enum": values} for values in ([1.0, 2, 2.5], ["a", "b", None], [True, 1, "", [1]])),
    *({"required": [key]} for key in "abc"),
    *({"required": ["a"], "properties": {"a": {"const": tag}}} for tag in (1, "a", "b")),
    {"$ref": "#/$defs/shared"},
    {"$ref": "#/$defs/shared", "type": "object"},
]
NAMES = [{"type": "string"}, {"enum": ["a", "b"]}, {"pattern": "^[ac]"}, {"maxLength": 1}, False]


def matcher_for(grammar):
    return LLMatcher(BYTES, grammar, log_level=0)


def accepts(matcher, text):
    matcher = matcher.deep_copy()
    data = list(text.encode())
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


class Vocabulary:
    """A tokenizer's tokens of text, by which a walk is steered."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        ids = range(tokenizer.vocab_size)
        self.texts = [
            b"" if tokenizer.is_special_token(i) else tokenizer.decode_bytes([i]) for i in ids
        ]
        # 255 begins no UTF-8, and stands for the special tokens.
        self.firsts = np.array([text[0] if text else 255 for text in self.texts])


_BYTE_VOCABULARY = Vocabulary(BYTES)


def walk(matcher, random, limit=300, vocabulary=_BYTE_VOCABULARY):
    """A finished text, or None. Each walk has its favourite bytes, which lead it to the edges."""
    matcher = matcher.deep_copy()
    weights = np.full(256, 0.02)
    weights[32:127] = 1
    weights[list(b'"]}')] = 12
    weights[list(b"0123456789.,")] = 4
    for favourites in random.sample(
        [b"0", b"9", b"-.", b"\\u06", b"ab", b"29", b"\xc3\xd9\xa1", b",{["], 2
    ):
        weights[list(favourites)] *= random.choice([5, 100])
    weights[255] = 0
    stopping = random.choice([0.03, 0.5])
    firsts = vocabulary.firsts
    text = bytearray()
    while len(text) < limit:
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        assert not matcher.is_error(), (matcher.get_error(), text)
        allowed = np.flatnonzero(np.unpackbits(mask, bitorder="little")[: len(firsts)])
        chances = (np.bincount(firsts[allowed], minlength=256) > 0) * weights
        if matcher.is_accepting() and (not chances.any() or random.random() < stopping):
            return text.decode()
        assert chances.any(), ("a dead end", text)
        sums = np.cumsum(chances)
        first = np.searchsorted(sums, random.random() * sums[-1], "right")
        token = int(random.choice(allowed[firsts[allowed] == first]))
        text += vocabulary.texts[token]
        matcher.consume_token(token)
    return None


def random_range(random):
    schema = {"type": random.choice(["number", "number", "integer"])}
    bounds = sorted(random.choice(NUMBERS) * random.choice([1, 1, -1]) for _ in range(2))
    for bound, side in zip(bounds, ["minimum", "maximum"], strict=True):
        if random.random() < 0.8:
            schema[random.choice([side, "exclusive" + side.title()])] = bound
    if random.random() < 0.25:
        schema["multipleOf"] = random.choice(STEPS)
    return schema


def random_string(random):
    choices = {
        "format": FORMATS,
        "pattern": PATTERNS,
        "minLength": [0, 1, 3],
        "maxLength": [1, 4, 30],
    }
    return {"type": "string"} | _some(random, choices, 0.35)


def random_schema(random, depth=2):
    def part():
        return random_schema(random, depth - 1)

    kind = random.randrange(8 if depth else 3)
    if kind == 0:
        return random_range(random)
    if kind == 1:
        return random_string(random)
    if kind == 2:
        values = [None, True, 1, 1.0, random.random(), "a", "\x01", [1e-30], {"a": -0.0}]
        return random.choice(
            [
                {"enum": random.sample(values, 3)},
                {"const": random.choice(values)},
                {"type": ["null", "boolean"]},
                {"$ref": "#/$defs/shared"},
            ]
        )
    if kind == 3:
        choices = {
            "items": [part(), part(), False],
            "prefixItems": [[part()]],
            "additionalItems": [False],
            "minItems": [1, 2],
            "maxItems": [0, 2],
        }
        return {"type": "array"} | _some(random, choices, 0.5)
    if kind in (4, 5):
        choices = {
            "properties": [{key: part() for key in random.sample(KEYS, 2)}],
            "required": [random.sample(KEYS, 1)],
            "additionalProperties": [False, part()],
        }
        rare = {
            "patternProperties": [{random.choice(PATTERNS): part()}],
            "minProperties": [1, 2],
            "maxProperties": [1, 3],
        }
        return {"type": "object"} | _some(random, choices, 0.7) | _some(random, rare, 0.2)
    if kind == 6:
        return {random.choice(["anyOf", "oneOf"]): [part(), part()]}
    # Two schemas of one type, the second of them between the keywords of the first.
    first = part()
    second = next(
        (s for s in (part() for _ in range(20)) if s.get("type") == first.get("type")), {}
    )
    keywords = [*first.items(), (random.choice(["allOf", "anyOf"]), [second])]
    return dict(random.sample(keywords, len(keywords)))


def random_logic(random, depth=2):
    """From so few values and keys that its schemas often overlap."""

    def part():
        return random_logic(random, depth - 1) if depth else random.choice([*SMALL, True, False])

    def keys():
        return random.sample("abc", random.choice([1, 1, 2]))

    of_kind = {
        "number": {
            "minimum": lambda: random.choice([0, 1.5]),
            "exclusiveMaximum": lambda: random.choice([2, 3]),
            "multipleOf": lambda: 2,
        },
        "string": {
            "minLength": lambda: 2,
            "maxLength": lambda: random.choice([1, 2]),
            "pattern": lambda: random.choice(["^a", "^b+$", r"^\w$", "^é"]),
        },
        "array": {
            "items": lambda: {"allOf": [part()]},  # Draft 4 takes no boolean here.
            "prefixItems": lambda: [part()],
            "minItems": lambda: 1,
            "maxItems": lambda: random.choice([1, 3]),
            "uniqueItems": lambda: True,
            "contains": part,
        },
        "object": {
            "properties": lambda: {key: part() for key in keys()},
            "required": keys,
            "additionalProperties": lambda: random.choice([False, part()]),
            "dependencies": lambda: {keys()[0]: random.choice([keys(), part()])},
            "dependentRequired": lambda: {keys()[0]: keys()},
            "dependentSchemas": lambda: {keys()[0]: part()},
            "propertyNames": lambda: random.choice(NAMES),
            "patternProperties": lambda: {"^[ab]": part()},
            "minProperties": lambda: 1,
            "maxProperties": lambda: random.choice([1, 3]),
        },
    }
    if not depth and random.random() < 0.6:
        return random.choice(SMALL)
    kind = random.choice([*of_kind, "object", "object"])
    schema = {"type": kind} if random.random() < 0.6 else {}
    for name, make in of_kind[kind].items():
        is_rare = kind == "object" and name not in ("properties", "required")
        if random.random() < (0.1 if is_rare else 0.6 if kind == "object" else 0.35):
            schema[name] = make()
    logic = (
        random.choice(["oneOf", "oneOf", "anyOf", "allOf", "not", "if", None]) if depth else None
    )
    if logic == "if":
        schema |= {"if": part(), "then": part(), "else": part()}
    elif logic:
        schema[logic] = part() if logic == "not" else [part() for _ in range(random.choice([2, 3]))]
    return schema


def _some(random, choices, share):
    return {name: random.choice(of) for name, of in choices.items() if random.random() < share}


def _multiple_of(validator, step, instance, schema):
    """In decimal, as the standard has it: jsonschema divides doubles, and refuses 0.3 for 0.1."""
    if not validator.is_type(instance, "number"):
        return
    if abs(instance) == math.inf or Fraction(repr(instance)) % Fraction(repr(step)):
        yield jsonschema.ValidationError(f"{instance} is no multiple of {step}")


def _formats():
    """jsonschema's own checks, and the standard library's where it lacks the packages for one."""
    checker = jsonschema.FormatChecker([])
    checker.checkers |= jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers
    label = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
    checks = {
        "date": date.fromisoformat,
        "time": lambda text: time.fromisoformat(text.upper()).tzinfo,
        "date-time": lambda text: datetime.fromisoformat(text.upper()).tzinfo,
        "ipv6": ipaddress.IPv6Address,
        "hostname": lambda text: len(text) <= 253 and re.fullmatch(rf"{label}(\.{label})*", text),
    }
    for name, check in checks.items():
        if name not in checker.checkers:
            checker.checks(name, ValueError)(lambda v, c=check: not isinstance(v, str) or c(v))
    return checker


_FORMATS = _formats()


@cache
def _in_decimal(draft):
    return jsonschema.validators.extend(draft, {"multipleOf": _multiple_of})


def faults(schema, text):
    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    # An empty registry, or jsonschema would fetch a remote `$ref`.
    validator = _in_decimal(draft)(schema, format_checker=_FORMATS, registry=Registry())
    return [error.message for error in validator.iter_errors(json.loads(text))]
