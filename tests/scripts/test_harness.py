"""The benchmarks' paired turns, and the figures that come of them."""

import importlib
from functools import partial
from pathlib import Path

import pytest

from hocket import EngineConfig
from hocket.cli.flags import engine_config
from hocket.cli.main import build_parser


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return lambda name: importlib.import_module(f"benchmarks.harness.{name}")


async def test_a_turn_has_one_new_seed_and_who_goes_first_rotates(harness):
    order = []

    async def trial(name, seed):
        order.append(name)
        return seed

    seeds = await harness("turns").take_turns({name: partial(trial, name) for name in "abc"}, 3)
    assert "".join(order) == "abcbcacab"
    assert seeds["a"] == seeds["b"] == seeds["c"]
    assert len(set(seeds["a"])) == 3


def test_a_ratio_is_the_median_of_the_turns_ratios(harness):
    assert harness("tables").speed_ratio([1, 2, 4], [4, 1, 6]) == "1.50 (0.50 to 4.00)"


def test_settings_reach_a_server_as_they_are(harness):
    settings = {
        "model": "a/b",
        "max_model_len": 64,
        "quantization": "int8",
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "double_sparsity": {"channels": 16},
    }
    arguments = build_parser().parse_args(["serve", *harness("launches").as_arguments(settings)])
    assert engine_config(arguments) == EngineConfig(**settings)
