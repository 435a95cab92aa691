"""The table of vLLM's flags, against vLLM's own parser. `scripts/test-vllm` runs this."""

import argparse
import dataclasses
import shlex

import pytest

from hocket.cli.vllm_flags import VLLM_FLAGS
from tests.support.commands import parsed, served

vllm = pytest.importorskip("vllm", reason="needs vLLM: run scripts/test-vllm")


@pytest.fixture(scope="module")
def theirs():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())


def test_the_table_has_every_flag_with_its_count_of_values(theirs):
    ours = {spelling: flag.nargs for flag in VLLM_FLAGS.values() for spelling in flag.spellings}
    expected = {
        spelling.replace("--no-", "--"): action.nargs
        for action in theirs._actions
        if action.dest != "help"
        for spelling in action.option_strings
    }
    assert len(expected) > 250
    assert {spelling: ours.get(spelling, "missing") for spelling in expected} == expected


def test_what_is_passed_on_is_an_argument_of_vllms_engine():
    known = {field.name for field in dataclasses.fields(vllm.AsyncEngineArgs)}
    passed = {flag.name[2:].replace("-", "_") for flag in VLLM_FLAGS.values() if flag.to_vllm}
    assert passed - known == set()


def test_no_flag_is_refused_at_vllms_default(theirs):
    """Charts and launchers write the defaults out."""
    for action in theirs._actions:
        if action.dest == "model" or action.default in (None, argparse.SUPPRESS):
            continue
        if isinstance(action, argparse.BooleanOptionalAction):
            words = [action.option_strings[0].replace("--", "--" if action.default else "--no-")]
        elif isinstance(action.default, str | int | float) and action.nargs is None:
            words = [action.option_strings[0], str(action.default)]
        else:
            continue
        assert served(f"m {shlex.join(words)}").model == "m"


@pytest.mark.parametrize(
    "flags",
    [
        "-tp 2 --pipeline_parallel_size=3 --max-model-len 25.6k --max-num-batched-tokens 8K",
        "--no-enable-prefix-caching --enforce_eager --seed -1 --device-memory-utilization .5",
        "--hf-overrides.a.b_c 8k --hf_overrides.a.d=x.y --hf-overrides.e+ f,g --hf-overrides.e+ h",
        "--default-chat-template-kwargs.enable_thinking false --api-key a b --port=8123",
        "--engine vllm --block-size 32 --no-enable-chunked-prefill --kv-cache-memory-bytes 1G",
        "--engine vllm -sc.method ngram -sc.num_speculative_tokens 2 --cudagraph-capture-sizes 1 2",
    ],
)
def test_both_read_the_same_values(theirs, flags):
    expected = vars(theirs.parse_args(["m", *flags.removeprefix("--engine vllm").split()]))
    given = {name: value for name, value in expected.items() if value != theirs.get_default(name)}
    ours = vars(parsed(f"serve m {flags}"))
    ours |= ours.get("vllm_args", {}) | {"model_tag": "m"}
    assert len(given) > 1
    assert {name: ours.get(name) for name in given} == given
