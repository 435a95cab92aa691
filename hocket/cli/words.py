"""Splits a command line into flags and other words, in argparse's spellings and in vLLM's."""

import difflib
import json
import re
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hocket.runtime.spellings import read_count

_NEGATIVE_NUMBER = re.compile(r"-\d+|-\d*\.\d+")
# A flag as a web page leaves it: with a long dash, or after a backslash and spaces.
_PASTED = re.compile(r"(?:\s+--?|-?[\u2010-\u2015\u2212]+-?)([\w-]+)([.=].*)?")
_TRUTHS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}


@dataclass(frozen=True)
class Shape:
    """What follows a flag."""

    name: str
    least: int
    most: int | None
    is_json: bool = False


@dataclass(frozen=True)
class Given:
    """A flag under its full name."""

    name: str
    values: Sequence[str] = ()
    on: bool = True  # of a switch
    keys: tuple[str, ...] = ()  # after the dots of a JSON flag's name


class Vocabulary:
    """The flags of one command."""

    def __init__(self, shapes: Mapping[str, Shape], own: Collection[str]) -> None:
        """Both go by spelling. An abbreviation means one of Hocket's `own` flags if it can."""
        self._shapes = shapes
        self._own = own

    def find(self, spelling: str) -> tuple[Shape, bool]:
        """Also whether it is the flag itself, and not its `--no-` form."""
        spelling = spelling.replace("_", "-")
        negated = "--" + spelling.removeprefix("--no-")
        if spelling in self._shapes:
            return self._shapes[spelling], True
        if negated in self._shapes and self._shapes[negated].most == 0:
            return self._shapes[negated], False
        if spelling.startswith("--"):
            if found := self._abbreviated(spelling, self._shapes):
                return found, True
            switches = [name for name, shape in self._shapes.items() if shape.most == 0]
            if found := self._abbreviated(negated, switches):
                return found, False
        if (opposite := spelling.replace("--disable-", "--enable-")) in self._shapes:
            raise ValueError(f"unknown flag {spelling}: did you mean --no-{opposite[2:]}?")
        nearest = difflib.get_close_matches("--" + spelling.lstrip("-")[:80], self._shapes, n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else "--help lists the flags"
        raise ValueError(f"unknown flag {spelling}: {hint}")

    def __contains__(self, spelling: str) -> bool:
        return spelling in self._shapes

    def _abbreviated(self, start: str, spellings: Iterable[str]) -> Shape | None:
        matches = [spelling for spelling in spellings if spelling.startswith(start)]
        own = [spelling for spelling in matches if spelling in self._own]
        names = sorted({self._shapes[spelling].name for spelling in own or matches})
        if len(names) > 1:
            raise ValueError(f"{start} could be any of {', '.join(names)}")
        return self._shapes[names[0]] if names else None


def split(
    line: Sequence[str], vocabulary: Vocabulary, has_prompts: bool
) -> tuple[list[Given], list[str]]:
    """Its flags, and its other words. No message here has a value in it, which may be a key."""
    flags = []
    others: list[str] = []
    words = deque(line)
    while words:
        word = words.popleft()
        if word == "--":
            others += words
            break
        if not _is_flag(word):
            others.append(word)
            continue
        spelling, keys, attached = _parts(word, vocabulary)
        shape, on = vocabulary.find(spelling)
        values = [] if attached is None else [attached]
        if shape.most == 0:
            # An older vLLM took `--switch False`.
            if not (values or has_prompts) and words and words[0].lower() in ("true", "false"):
                values.append(words.popleft())
            flags.append(Given(shape.name, on=on == (not values or read_truth(shape, values[0]))))
            continue
        while attached is None and words and not _is_flag(words[0]) and len(values) != shape.most:
            values.append(words.popleft())
        flags.append(with_values(shape, values, keys))
    return flags, others


def check_pasted(line: Iterable[str], vocabulary: Vocabulary) -> None:
    """Such a flag and its value would pass for two more models, names or keys."""
    for word in line:
        if pasted := _PASTED.fullmatch(word):
            for spelling in f"-{pasted[1]}", f"--{pasted[1].replace('_', '-')}":
                if spelling in vocabulary or spelling.replace("--no-", "--") in vocabulary:
                    raise ValueError(
                        f"type {spelling} again: it starts with a long dash or with a space"
                    )


def with_values(shape: Shape, values: Sequence[str], keys: tuple[str, ...] = ()) -> Given:
    if len(values) < shape.least:
        needs = "a value" if shape.least == 1 else f"{shape.least} values"
        raise ValueError(f"{shape.name} needs {needs}")
    if shape.most is not None and len(values) > shape.most:
        raise ValueError(f"{shape.name} cannot take {len(values)} values")
    if shape.name == "--optimization-level" and (keys or values[0].lstrip().startswith("{")):
        return Given("--compilation-config", values, keys=keys)  # `-O` once stood for this.
    if keys and not shape.is_json:
        raise ValueError(f"{shape.name} is not JSON, so it has no key {keys[0]}")
    return Given(shape.name, values, keys=keys)


def read_truth(shape: Shape, text: str) -> bool:
    if text.strip().lower() not in _TRUTHS:
        raise ValueError(f"{shape.name} is a switch: it can only be true or false")
    return _TRUTHS[text.strip().lower()]


def read_object(name: str, text: str) -> dict[str, Any]:
    """A JSON object; or `image=2,video=0`, as an older vLLM took its limits."""
    if re.fullmatch(r"\w+=\d+(, ?\w+=\d+)*", text, re.ASCII):
        return {key: int(count) for key, count in re.findall(r"(\w+)=(\d+)", text)}
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{name} must be a JSON object, in braces")
    return found


def join_keys(flags: Sequence[Given]) -> list[Given]:
    """`--flag.a.b 1` sets one key of the flag's JSON, and `--flag.a+ x,y` adds to a list there."""
    objects: dict[str, dict[str, Any]] = {flag.name: {} for flag in flags if flag.keys}
    for flag in flags:
        if flag.name in objects and not flag.keys:
            objects[flag.name] = read_object(flag.name, flag.values[0])
    for flag in flags:
        if flag.keys:
            _set_key(objects[flag.name], flag.keys, flag.values[0])
    whole = [flag for flag in flags if flag.name not in objects]
    return whole + [Given(name, [json.dumps(found)]) for name, found in objects.items()]


def _set_key(found: dict[str, Any], keys: Sequence[str], text: str) -> None:
    for key in keys[:-1]:
        if not isinstance(found.get(key), dict):
            found[key] = {}
        found = found[key]
    key = keys[-1].removesuffix("+")
    if key == keys[-1]:
        found[key] = _key_value(text)
    else:
        before = found[key] if isinstance(found.get(key), list) else []
        found[key] = before + text.split(",")


def _key_value(text: str) -> Any:
    for read in json.loads, read_count:
        with suppress(ValueError, RecursionError):
            return read(text)
    # As a text, "False" would count as true in a template.
    return {"True": True, "False": False}.get(text, text)


def _is_flag(word: str) -> bool:
    name = word.partition("=")[0]
    is_text = " " in name or word == "-" or _NEGATIVE_NUMBER.fullmatch(word)
    return word.startswith("-") and not is_text


def _parts(word: str, vocabulary: Vocabulary) -> tuple[str, tuple[str, ...], str | None]:
    """A flag's spelling, the keys after its dots, and a value that is attached to it."""
    name, equals, attached = word.partition("=")
    spelling, *keys = name.split(".")
    is_mistyped = "-" + spelling.replace("_", "-") in vocabulary  # as in `-revision`
    if spelling not in vocabulary and word[:2] in vocabulary and not is_mistyped:
        return word[:2], (), word[2:]  # as in `-O3`
    return spelling, tuple(keys), attached if equals else None
