"""The benchmarks' paired turns, and the figures that come of them."""

import argparse
import importlib
from functools import partial
from pathlib import Path

import pytest

from hocket import EngineConfig
from hocket.cli.flags import engine_config
from hocket.cli.main import build_parser
from tests.support.engines import running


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


async def test_a_batch_runs_from_file_to_file(harness, llama, tmp_path):
    batches = harness("batches")
    batches.write_requests(tmp_path / "in", [{"prompt": [1, 2], "max_tokens": 2}] * 3)
    async with running(llama) as engine:
        assert await batches.run_batch(engine, tmp_path / "in", tmp_path / "out") == 3
    assert len((tmp_path / "out").read_text().splitlines()) == 3


@pytest.mark.exhaustive
def test_every_benchmark_has_its_options_and_its_run(harness):
    from bench import BENCHMARKS

    for name in BENCHMARKS.keys() - {"plot"}:  # That needs matplotlib.
        benchmark = importlib.import_module(f"benchmarks.{BENCHMARKS[name][0]}")
        parser = argparse.ArgumentParser()
        benchmark.add_options(parser)
        assert "usage" in parser.format_help()
        assert callable(benchmark.run)
