"""A command line, read as `hocket` reads it."""

import shlex
from functools import cache

import pytest

from hocket.cli.main import build_parser
from hocket.cli.serve import model_configs

_parser = cache(build_parser)


def parsed(line):
    return _parser().parse_args(shlex.split(line))


def served(line):
    """The settings of `hocket serve LINE`."""
    (config,) = model_configs(parsed(f"serve {line}"))
    return config


def refusal(line, capsys):
    with pytest.raises(SystemExit) as ended:
        parsed(line)
    assert ended.value.code == 2
    return capsys.readouterr().err
