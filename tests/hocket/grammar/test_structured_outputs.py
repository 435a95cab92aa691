"""Each kind of vLLM's `structured_outputs` allows its texts and no others."""

import json

import pytest

from hocket.chat.tools import ChatOptions
from hocket.grammar.demand import read_demand
from hocket.runtime.errors import InvalidRequestError
from tests.support.schemas import accepts, matcher_for

PAIR = {"properties": {"a": {"type": "integer"}}, "required": ["a"], "type": "object"}
INTRICATE = {"oneOf": [{"required": [str(i)]} for i in range(40)]}
SUMS = """\ufeff# Sums, as an editor on Windows saves them.\r
root ::= sum-of "=" [0-9]{1, 2}\r
sum-of ::= term ("+" term)*  # a comment with a " in it\r
term ::= [0-9]+\r
    | "(" sum-of ")"\r
"""
LARK = """
%llguidance {}
start: "<b>" WORD ("/" WORD)* "}" %json {"exclusiveMinimum": 0, "type": "number"}  // a " or a {
WORD: /[a-z{]{1,3}/
"""
CASES = [
    ({"json": PAIR}, ['{"a": 1}', '{"a":1,"b":2}'], ['{"a":  1}', "{}"]),
    ({"json": '{"type": "null"}', "regex": None, "json_object": False}, ["null"], ["1"]),
    ({"json": PAIR, "disable_any_whitespace": True}, ['{"a":1}'], ['{"a": 1}']),
    ({"json": PAIR, "disable_additional_properties": True}, ['{"a": 1}'], ['{"a": 1, "b": 2}']),
    (
        {"json_object": True, "whitespace_pattern": r"[\n\s]{0,2}"},
        ['{"a":1,\n "b":\t2}'],
        ['{"a":   1}', '{"a":\f1}', "[]"],
    ),
    ({"regex": r"\d+/a"}, ["12/a"], ["\u0663/a", "12"]),
    ({"choice": ["a", "ab", '"\n}', "é😀", "\x7f"]}, ["a", "ab", '"\n}', "é😀", "\x7f"], ["", "b"]),
    ({"choice": ["", "a.*"]}, ["", "a.*"], ["ab"]),
    ({"grammar": SUMS}, ["1+(2+3)=6", "(1)=10"], ["1+=1", "(1=1", "1=100"]),
    ({"grammar": 'root ::= digits "1"\ndigits ::= [0-9]+'}, ["11", "201"], ["1", "12"]),
    ({"grammar": r'root ::= "\u00e9\x41\n" . [^a-c\]&&/-] ("x" |)'}, ["éA\n\nd"], ["éA\n\n&"]),
    ({"grammar": 'root ::= | "(" root ")" start\nstart ::= "!"?'}, ["", "(())!"], ["("]),
    ({"grammar": LARK}, ["<b>ab/{}0.5"], ["<b>ab}0", "<b>abcd}1"]),
    ({"grammar": 'start: "a"+\n%ignore " "'}, ["a a"], ["b"]),
]


@pytest.mark.parametrize(("outputs", "valid", "invalid"), CASES)
def test_the_texts_that_are_allowed(outputs, valid, invalid):
    demand = read_demand({"structured_outputs": outputs}, ChatOptions())
    start = matcher_for(f"start: answer\nanswer: {demand.answer}")
    assert not start.get_error()
    assert [text for text in valid + invalid if accepts(start, text)] == valid


REFUSED = [
    ({}, "has none"),
    ({"json_object": False}, "has none"),
    ({"regex": "a", "choice": ["a"]}, "has regex and choice"),
    ({"backend": "outlines"}, "unknown field `backend`"),
    ({"choice": []}, "choice"),
    ({"choice": [1]}, "choice"),
    ({"choice": ["\ud800"]}, "surrogate|Unicode"),
    ({"choice": ["a" * 1000] * 1000}, "too large"),
    ({"json": "[]"}, "expected a JSON object"),
    ({"structural_tag": "{}"}, "structural_tag is not supported"),
    ({"json_object": True, "whitespace_pattern": "[^a]"}, "whitespace_pattern"),
    ({"json_object": True, "whitespace_pattern": ")|("}, "whitespace_pattern"),
    ({"json_object": True, "whitespace_pattern": "", "disable_any_whitespace": True}, "combined"),
    ({"grammar": " "}, "needs the rule `root`"),
    ({"grammar": "a" * 500_001}, "too large"),
    ({"grammar": 'root ::= "a"\nb ::= c'}, "'c' in line 2 is not defined"),
    ({"grammar": 'root ::= "a"\nroot ::= "b"'}, "defined twice"),
    ({"grammar": r'root ::= "\q"'}, "no escape"),
    ({"grammar": 'root ::= "a'}, "line 1"),
    ({"grammar": 'start: "a"\n}\nb: %lark {\nstart: "b"'}, "braces"),
    ({"grammar": "start: " + f"%json {json.dumps(INTRICATE)} " * 20}, "too intricate"),
    ({"grammar": "start: <|im_end|>"}, "im_end"),
    ({"grammar": "start: a\na[max_tokens=3]: /.*/"}, "max_tokens"),
    ({"grammar": '%llguidance {"allow_invalid_utf8": true}\nstart: "a"'}, "options"),
]


@pytest.mark.parametrize(("outputs", "reason"), REFUSED)
def test_a_refusal_names_the_field_and_the_cause(outputs, reason):
    with pytest.raises(InvalidRequestError, match=f"^structured_outputs: .*({reason})"):
        read_demand({"structured_outputs": outputs}, ChatOptions())


@pytest.mark.parametrize("other", [{"regex": "a"}, {"json_schema": {}}])
def test_a_reply_has_one_form(other):
    with pytest.raises(InvalidRequestError, match=r"^structured_outputs: cannot be combined"):
        read_demand({"structured_outputs": {"regex": "a"}} | other, ChatOptions())
