"""Restates a GBNF grammar, the EBNF of llama.cpp and XGrammar, in llguidance's Lark syntax.

llguidance's own converter takes time that is quadratic in the rules, misreads `\\u00e9`, and takes
no `|` at the start of a line.
"""

import json
import re
from collections.abc import Iterator

_TOKEN = re.compile(
    r"""(?P<blank>\s+|\#.*)
    | (?P<head>[\w-]++)\s*+::=
    | (?P<name>[\w-]++)
    | "(?P<literal>(?:[^"\\]|\\.)*+)"
    | \[(?P<members>(?:[^\]\\]|\\.)*+)\]
    | (?P<operator>[()|*+?]|\{\s*+\d++\s*+(?:,\s*+\d*+\s*+)?\})
    | (?P<any>\.)
    | (?P<other>.)""",
    re.VERBOSE,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.DOTALL)
_CONTROLS = dict(zip("0abefnrtv", "\0\a\b\x1b\f\n\r\t\v", strict=True))

_Rules = dict[str, list[re.Match[str]]]


def gbnf_to_lark(text: str) -> str:
    """Raises `ValueError` to refuse it."""
    rules = _read_rules(text)
    if "root" not in rules:
        raise ValueError("a GBNF grammar needs the rule `root`, and a Lark grammar `start`")
    regular = _regular(rules)
    names = {name: f"T{i}" if name in regular else f"r{i}" for i, name in enumerate(rules)}
    lines = [f"{names[name]}: {' '.join(_body(body, names))}" for name, body in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def lark_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _read_rules(text: str) -> _Rules:
    rules: _Rules = {}
    body = None
    for token in _TOKEN.finditer(text):
        if token["head"]:
            if token["head"] in rules:
                raise _fault(token, "is defined twice")
            body = rules[token["head"]] = []
        elif token["blank"]:
            continue
        elif token["other"] or body is None:
            raise _fault(token, "is not expected in GBNF; a Lark grammar needs the rule `start`")
        else:
            body.append(token)
    return rules


def _regular(rules: _Rules) -> set[str]:
    """The rules that lead to no recursion. As terminals, they are matched far faster."""
    needs: dict[str, set[str]] = {name: set() for name in rules}
    users: dict[str, set[str]] = {name: set() for name in rules}
    for name, body in rules.items():
        for token in body:
            if used := token["name"]:
                if used not in rules:
                    raise _fault(token, "is not defined")
                needs[name].add(used)
                users[used].add(name)
    regular = [name for name in rules if not needs[name]]
    for name in regular:  # It grows meanwhile.
        for user in users[name]:
            needs[user].remove(name)
            if not needs[user]:
                regular.append(user)
    return set(regular)


def _body(tokens: list[re.Match[str]], names: dict[str, str]) -> Iterator[str]:
    is_empty = True  # of the alternative so far, which llguidance wants spelled out
    for token in tokens:
        if is_empty and token[0] in ("|", ")"):
            yield '""'
        is_empty = token[0] in ("|", "(")
        match token.lastgroup:
            case "name":
                yield names[token[0]]
            case "literal":
                letters = map(_unescaped, _CHARACTER.findall(token["literal"]))
                yield lark_string("".join(letters))
            case "members":
                yield _class(token["members"])
            case "any":
                yield "/(?s:.)/"
            case _:
                yield "".join(token[0].split())
    if is_empty:
        yield '""'


def _class(members: str) -> str:
    """Each member by its code, since `&&`, `[` and others mean more in a class of Rust's."""
    negation = "^" if members.startswith("^") else ""
    spelled = _CHARACTER.findall(members.removeprefix("^"))
    parts = []
    starts_range = False
    for i, each in enumerate(spelled):
        if each == "-" and starts_range and i + 1 < len(spelled):
            parts.append("-")
            starts_range = False
        else:
            starts_range = parts[-1:] != ["-"]
            parts.append(rf"\x{{{ord(_unescaped(each)):x}}}")
    return f"/[{negation}{''.join(parts)}]/" if parts or not negation else "/(?s:.)/"


def _unescaped(spelled: str) -> str:
    if len(spelled) == 1:
        return spelled
    if len(spelled) > 2:
        code = int(spelled[2:], 16)
        if code <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF:
            return chr(code)
    elif spelled[1] in _CONTROLS or not spelled[1].isalnum():
        return _CONTROLS.get(spelled[1], spelled[1])
    raise ValueError(f"GBNF has no escape {spelled}")


def _fault(token: re.Match[str], reason: str) -> ValueError:
    line = token.string.count("\n", 0, token.start()) + 1
    return ValueError(f"{(token['head'] or token[0])[:40]!r} in line {line} {reason}")
