"""Gets a hosted model's `ModelInfo`, which takes torch to find, for a process that may have none.

As a script, this is the process that has torch.
"""

import json
import sys
from functools import lru_cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from hocket.models import child
from hocket.models.encoders.families import has_encoder
from hocket.models.hosted.failures import UnusableError, explained
from hocket.models.hosted.spec import HostedSpec
from hocket.models.model import ModelInfo
from hocket.models.weights.checkpoint import Checkpoint, CheckpointError
from hocket.models.weights.digests import digest_file


class Question(msgspec.Struct, frozen=True):
    name: str
    commit: str | None
    files: tuple[str, ...]
    config: str  # JSON
    trust_remote_code: bool
    code: tuple[str, ...]  # digests of the checkpoint's Python files, if they may run


class Answer(ModelInfo, frozen=True, kw_only=True, tag=True):
    spec: HostedSpec


class Refusal(msgspec.Struct, frozen=True, tag=True):
    reason: str
    broken: bool  # as opposed to sound, but beyond Hocket


def hosted_info(
    checkpoint: Checkpoint, config: dict[str, Any], trust_remote_code: bool, may_import_torch: bool
) -> ModelInfo:
    """Raises `NotImplementedError` or `ValueError`. It blocks, for seconds the first time."""
    question = Question(
        name=checkpoint.name,
        commit=checkpoint.commit,
        files=tuple(sorted(checkpoint.files)),
        config=json.dumps(config),
        trust_remote_code=trust_remote_code,
        code=checkpoint.code_digests() if trust_remote_code else (),
    )
    return _ask(question, may_import_torch)


@lru_cache(maxsize=16)
def _ask(question: Question, may_import_torch: bool) -> ModelInfo:
    if may_import_torch or "torch" in sys.modules:
        with child.IMPORTING:
            answer = _answer(question)
    else:
        ask = partial(child.ask_a_process, __file__, question, Answer | Refusal)
        answer = child.kept_on_disk("models", [question, _software()], Answer, ask)
    if isinstance(answer, Refusal):
        raise (ValueError if answer.broken else NotImplementedError)(answer.reason)
    return ModelInfo(**msgspec.structs.asdict(answer))


def _software() -> list[str]:
    """All that an answer depends on, besides its question."""
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.py"), *here.glob("hosted/*.py"), *here.glob("encoders/*.py")])
    return [version("torch"), version("transformers"), *map(digest_file, sources)]


def _answer(question: Question) -> Answer | Refusal:
    # These import torch.
    from hocket.models.encoders.describe import describe_encoder
    from hocket.models.hosted.describe import describe_hosted

    checkpoint = Checkpoint(question.name, question.commit, frozenset(question.files))
    config = json.loads(question.config)
    try:
        _check_known(config, question.trust_remote_code)
        with explained("Hocket cannot follow its code"):
            if has_encoder(config):
                info = describe_encoder(config)
            else:
                info = describe_hosted(checkpoint, config, question.trust_remote_code)
    except NotImplementedError as error:
        return Refusal(str(error), broken=False)
    except (UnusableError, CheckpointError) as error:
        return Refusal(" ".join(str(error).split()), broken=True)
    return Answer(**msgspec.structs.asdict(info))


def _check_known(config: dict[str, Any], trust_remote_code: bool) -> None:
    import transformers

    model_type = config["model_type"]
    if model_type in transformers.CONFIG_MAPPING:
        return
    missing = f"transformers {transformers.__version__} has no model type {model_type!r}"
    if not config.get("auto_map"):
        raise NotImplementedError(missing)
    if not trust_remote_code:
        raise UnusableError(
            f"{missing}. The checkpoint has code of its own: to run that, set "
            "trust_remote_code=True (--trust-remote-code)"
        )


if __name__ == "__main__":
    asked = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=Question)
    Path(sys.argv[1]).write_bytes(msgspec.msgpack.encode(_answer(asked)))
