"""The parser of one command. It reads vLLM's spellings, and leaves Hocket's flags to argparse."""

import argparse
import os
import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

from hocket.cli.config_file import read_config
from hocket.cli.terminal import plain
from hocket.cli.translation import Translation
from hocket.cli.vllm_flags import VLLM_FLAGS
from hocket.cli.words import Given, Shape, Vocabulary, check_pasted, join_keys, split

_SECRETS = ("--api-key", "--admin-key", "--hf-token")
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")
_COUNTS: dict[str | int | None, tuple[int, int | None]] = {
    None: (1, 1),
    "?": (0, 1),
    "+": (1, None),
    0: (0, 0),
    2: (2, 2),
}


class CommandParser(argparse.ArgumentParser):
    """Its results also have `notes` to show, and an `environment` to set."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        try:
            flags, others = self._read(args)
            translation = Translation(flags, self._own())
        except ValueError as error:
            self.error(str(error))
        if translation.refusals:
            self.error(*translation.refusals)
        words = [word for flag in translation.flags for word in self._words(flag)]
        arguments, extra = super().parse_known_args(
            [*words, "--", *others] if others else words, namespace
        )
        if extra := [word for word in extra if word != "--"]:
            has_secrets = any(flag.name in _SECRETS for flag in flags)
            named = "" if has_secrets else f": {' '.join(extra)}"
            self.error(f"there are more words than the command takes{named}")
        for flag in translation.flags:
            if (action := self._own()[flag.name]).nargs == "+":
                setattr(arguments, action.dest, self._values(flag, action.type or str))
        for name, keys in translation.additions.items():
            setattr(arguments, name, (getattr(arguments, name, None) or {}) | keys)
        arguments.notes = translation.notes
        arguments.environment = translation.environment
        return arguments, []

    def error(self, message: str, *more: str) -> NoReturn:
        self.exit(2, "".join(f"{self.prog}: {plain(line)}\n" for line in (message, *more)))

    def _own(self) -> dict[str, argparse.Action]:
        """By each flag's name, which is its first long spelling."""
        return {_name(action): action for action in self._actions if action.option_strings}

    @property
    def _has_prompts(self) -> bool:
        """Then no flag may take the words after its value."""
        return any(action.dest == "prompts" for action in self._actions)

    def _vocabulary(self) -> Vocabulary:
        shapes: dict[str, Shape] = {}
        for known in VLLM_FLAGS.values():
            shape = Shape(known.name, *_COUNTS[known.nargs], is_json=known.kind == "JSON")
            shapes |= dict.fromkeys(known.spellings, shape)
        own = self._own()
        for name, action in own.items():
            shape = Shape(name, *_COUNTS[action.nargs], is_json=action.metavar == "JSON")
            if name == "--served-model-name" and not self._has_prompts:
                shape = replace(shape, most=None)
            if name == "--lora-modules" and self._has_prompts:
                shape = replace(shape, most=1)
            spellings = VLLM_FLAGS[name].spellings if name in VLLM_FLAGS else ()
            for spelling in *action.option_strings, *spellings:
                if not spelling.startswith("--no-"):
                    shapes[spelling] = shape
        # `--served-model` keeps its meaning.
        return Vocabulary(shapes, own.keys() - {"--served-model-aliases"})

    def _read(self, line: Sequence[str]) -> tuple[list[Given], list[str]]:
        """The flags of the file and then those of the line; the model and the other words."""
        for word in line:
            if word == "--":
                break
            if word.startswith("--help="):
                self._explain(word.removeprefix("--help="))
        vocabulary = self._vocabulary()
        if not self._has_prompts:
            check_pasted(line, vocabulary)
        flags, others = split(line, vocabulary, self._has_prompts)
        files = [flag.values[0] for flag in flags if flag.name == "--config"]
        if len(files) > 1:
            raise ValueError("--config may be given only once")
        stored = read_config(files[0], vocabulary) if files else []
        model = _last_value(flags, "--model")
        stored_model = _last_value(stored, "--model")
        if self._has_prompts:
            names_model = len(others) > 1 and line[0] == others[0]
        else:
            if any(word.isspace() for word in others):
                raise ValueError("a word is blank: is there a space after a line's backslash?")
            if not (others or model or stored_model):
                flags, others = _release_models(flags)
            if model and others:
                raise ValueError("name the model once: as MODEL, or with --model")
            _check_keys(flags)
            names_model = bool(others)
        if first := model or (None if names_model else stored_model):
            others = [first, *others]
        replaced = {flag.name for flag in flags if not flag.keys}
        flags = [flag for flag in stored if flag.name not in replaced] + flags
        kept = [flag for flag in flags if flag.name not in ("--config", "--model")]
        return join_keys(kept), others

    def _values(self, flag: Given, read: Any) -> list[Any]:
        try:
            return [read(value) for value in flag.values]
        except ValueError as error:
            self.error(f"{flag.name}: {error}")

    def _words(self, flag: Given) -> list[str]:
        """A value is attached, so that it may start with a dash."""
        action = self._own()[flag.name]
        if action.nargs == 0:
            negated = f"--no-{flag.name[2:]}"
            spelling = flag.name if flag.on else negated
            return [spelling] if spelling in action.option_strings else []
        if action.nargs == "+":
            return []  # These are set afterwards.
        if action.nargs is None:
            return [f"{flag.name}={flag.values[0]}"]
        return [flag.name, *flag.values]

    def _explain(self, word: str) -> NoReturn:
        """`--help=WORD`, for vLLM's flags."""
        word = "" if word.lower() in ("all", "vllm") else word.lower().replace("_", "-")
        rows: dict[str, list[str]] = {}
        for flag in VLLM_FLAGS.values():
            if word == flag.verdict or any(word in spelling for spelling in flag.spellings):
                passed = ". With --engine vllm, vLLM gets it" if flag.to_vllm else ""
                rows.setdefault(f"{flag.verdict}: {flag.says}{passed}", []).append(flag.name)
        for heading, names in rows.items():
            print(heading)
            lines = textwrap.wrap(" ".join(names), 96, break_on_hyphens=False)
            print(textwrap.indent("\n".join(lines), "    "))
        if not rows:
            print(f"No flag of vLLM has {plain(word)!r} in its name.")
        self.exit()


def _name(action: argparse.Action) -> str:
    return next(spelling for spelling in action.option_strings if spelling.startswith("--"))


def _last_value(flags: Sequence[Given], name: str) -> str | None:
    return next((flag.values[0] for flag in reversed(flags) if flag.name == name), None)


def _release_models(flags: list[Given]) -> tuple[list[Given], list[str]]:
    """In `--api-key KEY MODEL`, a flag that takes several values has taken the model too."""
    has_list = any(flag.name == "--models" for flag in flags)
    for place, flag in reversed(list(enumerate(flags))):
        if flag.name not in ("--api-key", "--served-model-name") or len(flag.values) == 1:
            continue
        kept = 1 if flag.name == "--api-key" else len(flag.values) - 1
        models = list(flag.values[kept:])
        # A model's name must not become a key, nor a key be looked up as a model.
        if (len(models) > 1 or has_list) and not all(map(_is_surely_a_model, models)):
            raise _ambiguity(flag)
        shortened = replace(flag, values=flag.values[:kept])
        return [*flags[:place], shortened, *flags[place + 1 :]], models
    return flags, []


def _check_keys(flags: list[Given]) -> None:
    """In `MODEL --api-key KEY MODEL`, anyone could guess the second key."""
    for flag in flags:
        if flag.name == "--api-key" and any(map(_is_surely_a_model, flag.values[1:])):
            raise _ambiguity(flag)


def _ambiguity(flag: Given) -> ValueError:
    return ValueError(
        f"cannot tell the values of {flag.name} from the models: put each MODEL first, "
        "or the values in a --config file"
    )


def _is_surely_a_model(word: str) -> bool:
    return bool(_HUB_ID.fullmatch(word)) or os.path.isdir(word)
