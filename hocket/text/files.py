"""Hands a checkpoint's tokenizer files to transformers, and keeps torch out of this process."""

import codecs
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hocket.models import child
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.models.weights.scratch import Scratch, naming_the_disk
from hocket.text import resolver
from hocket.text.resolver import Question, Resolved

_SETTINGS = re.compile(
    r"(config|tokenizer[\w.]*|special_tokens_map|added_tokens)\.json"
    r"|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
)
_OTHER_VOCABULARY = re.compile(
    r"vocab\.(json|txt)|merges\.txt|tekken\.json|[\w.-]+\.model(\.v\d+)?"
)
_OWN_CODE = re.compile(r"[\w.-]+\.(py|tiktoken)")
_NEEDS_TRUST = (
    "its tokenizer is custom code, which runs only with trust_remote_code (--trust-remote-code); "
    "or name another in tokenizer (--tokenizer)"
)


class NoTokenizerError(CheckpointError):
    """The checkpoint has no tokenizer that loads, which still leaves it token ids."""

    def __init__(self, message: str, reason: str = "") -> None:
        """`reason` names no path, so clients may be told it."""
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class TokenizerFiles:
    checkpoint: Checkpoint
    trust_remote_code: bool = False

    def resolve(self, options: dict[str, Any] | None = None) -> Resolved:
        """`options` are `AutoTokenizer`'s. This blocks."""
        has_own_class = self._has_own_class()
        lacks_trust = has_own_class and not self.trust_remote_code
        run_code = has_own_class and self.trust_remote_code
        files = self._matching(_SETTINGS)
        vocabulary = self._matching(_OTHER_VOCABULARY)
        if run_code:
            files += vocabulary + self._matching(_OWN_CODE)
        elif "tokenizer.json" not in files:
            if lacks_trust and "tiktoken.model" in vocabulary:
                # Only the class knows how a text is split for this file. transformers would guess.
                raise self._failure(_NEEDS_TRUST)
            if not vocabulary:
                raise self._failure(_NEEDS_TRUST if lacks_trust else "it has no tokenizer files")
            files += vocabulary
        question = Question(self.checkpoint.name, options or {}, run_code)
        answer = _ask(self.checkpoint, files, question)
        if isinstance(answer, str):
            raise self._failure(_NEEDS_TRUST if lacks_trust else answer)
        return answer

    def plain_contents(self) -> dict[str, bytes]:
        """The files from which another process can build it, if it has no code of its own."""
        files = [file for file in self._matching(_SETTINGS) if "/" not in file]
        if "tokenizer.json" not in files:
            files += self._matching(_OTHER_VOCABULARY)
        return contents_of(self.checkpoint, files)

    def _failure(self, cause: str) -> CheckpointError:
        """A tokenizer.json that does not load is a broken checkpoint. Other files may be spare."""
        name = self.checkpoint.name
        if "tokenizer.json" not in self.checkpoint.files:
            wanted = ", ".join(self._matching(_OTHER_VOCABULARY)) or "tokenizer.json"
            reason = cause.replace(name, "the checkpoint")
            return NoTokenizerError(f"cannot load {wanted} of {name}: {cause}", reason)
        for file in self._matching(_SETTINGS):
            if file.endswith(".json"):
                self.checkpoint.settings(file)  # Names a broken file, as transformers does not.
        return CheckpointError(
            f"transformers cannot load the tokenizer.json and tokenizer_config.json of "
            f"{name}: {cause}"
        )

    def _matching(self, pattern: re.Pattern[str]) -> list[str]:
        return sorted(filter(pattern.fullmatch, self.checkpoint.files))

    def _has_own_class(self) -> bool:
        auto_map = self.checkpoint.settings("tokenizer_config.json").get("auto_map") or {}
        return isinstance(auto_map, list) or "AutoTokenizer" in auto_map


def contents_of(checkpoint: Checkpoint, files: list[str]) -> dict[str, bytes]:
    """transformers sees copies, which come from the one commit and have no byte-order mark."""
    return {
        file: checkpoint.path(file).read_bytes().removeprefix(codecs.BOM_UTF8) for file in files
    }


def _ask(checkpoint: Checkpoint, files: list[str], question: Question) -> Resolved | str:
    contents = contents_of(checkpoint, files)
    is_imported = "transformers.configuration_utils" in sys.modules
    if is_imported and not question.run_code:  # A checkpoint's modules stay out of this process.
        with _copies(contents) as folder, child.IMPORTING:
            return resolver.resolve(folder, question)

    def ask() -> Resolved | str:
        with _copies(contents) as folder:
            return child.ask_a_process(resolver.__file__, [str(folder), question], Resolved | str)

    key = [
        contents,
        question.options,
        question.run_code,
        checkpoint.name if checkpoint.commit else None,  # A folder's name decides nothing.
        version("transformers"),
        version("tokenizers"),
        Path(resolver.__file__).read_bytes(),
    ]
    return child.kept_on_disk("tokenizers", key, Resolved, ask)


@contextmanager
def _copies(contents: dict[str, bytes]) -> Iterator[Path]:
    with Scratch() as folder:
        for file, content in contents.items():
            with naming_the_disk():
                (folder / file).parent.mkdir(exist_ok=True)
                (folder / file).write_bytes(content)
        yield folder
