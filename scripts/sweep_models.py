"""Compares Hocket with transformers on a tiny random checkpoint of every causal `model_type`.

Each runs through an engine in fp32: packed, chunked, with a shared prefix, and past every window.
The exit status is 1 if any is wrong or crashes.
"""

import argparse
import asyncio
import json
import logging
import re
import sys
import tempfile
import textwrap
import traceback
from collections import Counter, defaultdict
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import transformers
import uvloop

from hocket import CheckpointError
from hocket.models.native.families import FAMILIES

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from tests.support import comparison, reference, same_bits, tiny_models  # noqa: E402
from tests.support.engines import prompt, running  # noqa: E402
from tests.support.tiny_configs import tiny_config  # noqa: E402

PAGE = ROOT / "docs/models.md"
TABLE = re.compile(r"(?<=<!-- sweep -->\n).*(?=<!-- end of sweep -->)", re.DOTALL)
SECONDS_FOR_A_TYPE = 900  # The first may have to compile every kernel.


class Verdict(StrEnum):
    EXACT = "exact"
    REFUSED = "refused"
    UNBUILT = "not buildable"
    WRONG = "wrong"
    CRASHED = "crashed"


@dataclass(frozen=True)
class Outcome:
    model_type: str
    model_impl: str
    verdict: Verdict
    reason: str

    @property
    def title(self) -> str:
        title = self.verdict.capitalize()
        if self.model_impl == "native":
            title += ", native"
        return f"{title}: {self.reason}" if self.reason else title


async def sweep(model_type: str, folder: str, settings: dict[str, Any]) -> list[Outcome]:
    try:
        tiny_models.build(model_type, folder)
        reference.logits(folder, prompt(2))
    except Exception as error:
        return [await without_reference(model_type, folder, settings, error)]
    # The prompts are token ids, and some types' tokenizer classes cannot read the tiny one.
    for file in Path(folder).glob("tokenizer*"):
        file.unlink()

    outcomes = []
    for model_impl in ["transformers", "native"] if model_type in FAMILIES else ["transformers"]:
        verdict, reason = await judge(folder, settings | {"model_impl": model_impl})
        outcomes.append(Outcome(model_type, model_impl, verdict, reason))
    reference.model.cache_clear()
    return outcomes


async def without_reference(
    model_type: str, folder: str, settings: dict[str, Any], error: Exception
) -> Outcome:
    """transformers cannot run the type on tokens, but Hocket must still answer its config."""
    try:
        config = tiny_config(model_type).to_json_string()
    except Exception:
        config = json.dumps({"model_type": model_type})
    Path(folder, "config.json").write_text(config)

    verdict, reason = await judge(folder, settings | {"load_format": "dummy"})
    if verdict == Verdict.CRASHED:
        return Outcome(model_type, "transformers", verdict, reason)
    answer = "Hocket refuses it" if verdict == Verdict.REFUSED else "Hocket runs it, unchecked"
    print(f"{model_type}: transformers raises {one_line(error)}", file=sys.stderr)
    return Outcome(model_type, "transformers", Verdict.UNBUILT, answer)


async def judge(folder: str, settings: dict[str, Any]) -> tuple[Verdict, str]:
    started = False
    try:
        async with asyncio.timeout(SECONDS_FOR_A_TYPE), running(folder, **settings) as engine:
            started = True
            if engine.config.load_format == "dummy":
                await engine.complete([prompt(50)], comparison.scored(2))
                return Verdict.UNBUILT, ""
            faults = await comparison.faults(engine, folder)
            if engine.config.batch_invariant:
                faults += await same_bits.faults(engine)
    except Exception as error:
        if isinstance(error, CheckpointError) and not started:
            return Verdict.REFUSED, reason_of(error, folder)
        traceback.print_exc()
        return Verdict.CRASHED, one_line(error)
    return (Verdict.WRONG if faults else Verdict.EXACT), "; ".join(faults)


def reason_of(error: CheckpointError, folder: str) -> str:
    """Without the checkpoint's name, figures and advice, so that like refusals read alike."""
    reason = str(error).removeprefix(f"cannot run {folder}: ").replace(folder, "it")
    return " ".join(re.sub(r" by [\d.]+%|\. vLLM may run it.*", "", reason).split())


def one_line(error: Exception) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", 200)


def summary(outcomes: list[Outcome]) -> str:
    counts = Counter(each.verdict for each in outcomes if each.model_impl == "transformers")
    listed = ", ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict)
    return f"Of {counts.total()} types in transformers {transformers.__version__}: {listed}."


def table(outcomes: list[Outcome]) -> str:
    lines = [summary(outcomes), "", "| Verdict | `model_type` |", "|---|---|"]
    for verdict in Verdict:
        names = defaultdict(list)
        for outcome in outcomes:
            if outcome.verdict == verdict:
                names[outcome.title].append(f"`{outcome.model_type}`")
        lines += [f"| {title} | {', '.join(names[title])} |" for title in sorted(names)]
    return "\n".join(lines) + "\n"


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="default: all")
    parser.add_argument("--tensor-parallel-size", "--ranks", type=int, default=1)
    parser.add_argument("--pipeline-parallel-size", "--stages", type=int, default=1)
    parser.add_argument("--data-parallel-size", type=int, default=1)
    parser.add_argument("--double-sparsity", type=json.loads, help='exact with {"tokens": 100}')
    parser.add_argument("--micro-batching", choices=["on", "off"], default="off")
    parser.add_argument("--batch-invariant", action="store_true", help="and compare the bits")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--write", action="store_true", help=f"the table in {PAGE.name}")
    settings = vars(parser.parse_args())
    types = settings.pop("types")
    write = settings.pop("write")
    if unknown := set(types) - {*tiny_models.CAUSAL_TYPES, *tiny_models.MULTIMODAL_TYPES}:
        parser.error(f"{min(unknown)} is no causal model_type")
    if write and types:
        parser.error("the table is of all types, so --write takes none")
    # It would warn of each model that it has no tokenizer.
    logging.getLogger("hocket.engine.request_settings").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    outcomes = []
    for model_type in types or tiny_models.CAUSAL_TYPES:
        with tempfile.TemporaryDirectory() as folder:
            for outcome in await sweep(model_type, folder, comparison.SETTINGS | settings):
                print(f"{model_type:26} {outcome.model_impl:12} {outcome.verdict} {outcome.reason}")
                outcomes.append(outcome)
        sys.stdout.flush()
    print(summary(outcomes))
    if write:
        PAGE.write_text(TABLE.sub(lambda _: table(outcomes), PAGE.read_text()))
    return int(any(each.verdict in (Verdict.WRONG, Verdict.CRASHED) for each in outcomes))


if __name__ == "__main__":
    sys.exit(uvloop.run(main()))
