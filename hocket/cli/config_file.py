"""`--config FILE`: flags as the keys of a YAML file. It may hold keys, so no message quotes it."""

import json
import re
from pathlib import Path

import yaml

from hocket.cli.words import Given, Vocabulary, read_truth, with_values

_NULL = "tag:yaml.org,2002:null"
_KEYS = ("--api-key", "--admin-key")
_JSON_LISTS = ("--allowed-headers", "--allowed-methods", "--lora-modules", "--models")
_MOST_BYTES = 1 << 20


class _Loader(yaml.SafeLoader):
    """To PyYAML's own, `1e6` is a text."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_config(path: str, vocabulary: Vocabulary) -> list[Given]:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read --config {path}: {error.strerror}") from None
    if len(content) > _MOST_BYTES:
        raise ValueError(f"--config {path} is larger than 1 MiB")
    try:
        return _flags(_Loader(content), vocabulary)
    except yaml.MarkedYAMLError as error:
        problem = re.sub(r" '[^'<]{3,}'", "", error.problem)
        if "\N{NO-BREAK SPACE}".encode() in content:  # as pasted from a web page
            problem += "; the file has no-break spaces, where YAML needs plain ones"
        where = f"line {error.problem_mark.line + 1}"
        raise ValueError(f"--config {path} is not YAML: {where}: {problem}") from None
    except yaml.YAMLError:
        raise ValueError(f"--config {path} is not text in UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"--config {path}: {error}") from None


def _flags(loader: yaml.SafeLoader, vocabulary: Vocabulary) -> list[Given]:
    root = loader.get_single_node()
    if root is None or root.tag == _NULL:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("it must have a line `flag: value` for each flag")
    loader.flatten_mapping(root)
    flags = []
    for key, node in root.value:
        try:
            if flag := _flag(_text(key), node, loader, vocabulary):
                flags.append(flag)
        except ValueError as error:
            raise ValueError(f"line {key.start_mark.line + 1}: {error}") from None
    return flags


def _flag(
    key: str, node: yaml.Node, loader: yaml.SafeLoader, vocabulary: Vocabulary
) -> Given | None:
    """A scalar stays the text that was written: to YAML, a name `1.10` or `007` is a number."""
    if not re.fullmatch(r"[\w.+-]+", key.strip()):
        raise ValueError("write `flag: value`, with a space after the colon")
    spelling, *keys = key.strip().lstrip("-").split(".")
    shape, on = vocabulary.find(f"-{spelling}" if f"-{spelling}" in vocabulary else f"--{spelling}")
    if shape.name == "--config":
        raise ValueError("one --config cannot name another")
    if node.tag == _NULL or node.value == []:
        if shape.name in _KEYS:  # It must not leave the server open.
            raise ValueError(f"{shape.name} must not be empty")
        return None
    if shape.most == 0:
        return Given(shape.name, on=on == read_truth(shape, _text(node)))
    is_json = shape.is_json or shape.name in _JSON_LISTS
    items = node.value if isinstance(node, yaml.SequenceNode) and not is_json else [node]
    if not is_json and not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise ValueError(f"{shape.name} takes no keys of its own")
    return with_values(shape, [_word(item, loader) for item in items], tuple(keys))


def _word(node: yaml.Node, loader: yaml.SafeLoader) -> str:
    if node.tag not in loader.yaml_constructors:
        raise ValueError("a tag such as !ENV is not read: write the value itself, in quotes")
    if isinstance(node, yaml.ScalarNode):
        return node.value
    text = ""
    try:
        # In pieces, since a few lines of aliases can stand for gigabytes.
        for piece in json.JSONEncoder(default=str).iterencode(loader.construct_document(node)):
            text += piece
            if len(text) > _MOST_BYTES:
                raise ValueError("its value is larger than 1 MiB")
    except TypeError:
        raise ValueError("its keys must be texts") from None
    return text


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise ValueError("one word belongs here")
    return node.value
