import json
import os
import subprocess
import sys

import pytest

from hocket import EngineConfig
from hocket.bench.workloads import WORKLOADS, Workload
from hocket.cli.batch import job_config
from hocket.cli.flags import engine_config
from hocket.cli.main import build_parser, main
from hocket.cli.terminal import plain, results_only, show
from tests.support.checkpoints import REAL_MODEL


def hocket(*arguments, stdin=""):
    command, environment = (
        [sys.executable, "-m", "hocket", *arguments],
        os.environ | {"RAY_ADDRESS": "local"},
    )
    return subprocess.run(command, input=stdin, env=environment, capture_output=True, text=True)


@pytest.mark.exhaustive
def test_generate_streams_each_reply_from_two_shards_on_a_private_ray():
    prompts = ["The capital of France is", "1, 2, 3, 4"]
    done = hocket(
        "generate", REAL_MODEL, *prompts, "--tensor-parallel-size", "2", "--max-tokens", "2"
    )
    assert (done.returncode, done.stdout) == (0, " Paris.\n, \n")
    assert "Loading the model on 2" in done.stderr


def test_chat_remembers_the_conversation():
    lines = "\ufeffMy name is Quilp.\r\n\r\nWhat is my name?\n"
    options = ["--executor", "local", "--temperature", "0", "--max-tokens", "16", "--stop", "\n"]
    done = hocket("chat", REAL_MODEL, *options, stdin=lines)
    _, second = done.stdout.splitlines()
    assert "Quilp" in second


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["/no/such/folder", "hi"], "neither a folder"),
        (["LLAMA", "hi", "--temperature", "-1"], "temperature"),
        (["LLAMA", "hi", "--tensor-parallel-size", "0"], "tensor_parallel_size"),
        (["LLAMA", "x" * 600, "--executor", "local", "--device", "cpu"], "prompt"),
    ],
)
def test_a_mistake_gets_one_message(llama, capsys, arguments, named):
    assert main(["generate", *(llama if word == "LLAMA" else word for word in arguments)]) == 1
    out, err = capsys.readouterr()
    assert out == "" and "Traceback" not in err
    assert err.splitlines()[-1].startswith("hocket: ") and named in err.splitlines()[-1]


def test_every_setting_is_a_flag():
    flags = [
        "--no-enable-prefix-caching",
        "--enforce-eager",
        "--max-model-len",
        "9",
        "--dtype",
        "float16",
    ]
    assert engine_config(build_parser().parse_args(["chat", "m", *flags])) == EngineConfig(
        "m", enable_prefix_caching=False, enforce_eager=True, max_model_len=9, dtype="float16"
    )


def test_replicas_and_pools_are_flags_and_batch_jobs_fill_the_gpus():
    def config(line):
        read = job_config if line.startswith("batch") else engine_config
        return read(build_parser().parse_args(line.split()))

    assert [config(f"batch m -i a -o b {more}").replicas for more in ("", "--replicas 3")] == [
        "auto",
        3,
    ]
    pools = config(
        'serve m --prefill-replicas 1 --decode-replicas 2 --prefill-overrides {"max_num_seqs":4}'
    )
    assert [pools.for_role(role).max_num_seqs for role in pools.roles] == [4, 256]


def test_only_results_reach_standard_output(capsys):
    with results_only():
        print("a worker died")
        show("Paris")
    assert tuple(capsys.readouterr()) == ("Paris", "a worker died\n")


def test_text_cannot_drive_a_terminal():
    assert plain("a\x1b[2J\r\x9b\tb\n") == "a\\x1b[2J\\x0d\\x9b\tb\n"


def test_bench_reports_each_workload(llama, capsys, monkeypatch):
    for name in WORKLOADS:
        monkeypatch.setitem(WORKLOADS, name, Workload(4, 2, 8, 4))
    assert main(["bench", llama, "--executor", "local", "--device", "cpu", "--json"]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["workload"] for row in rows] == list(WORKLOADS)
    assert all(row["tokens_per_second"] * row["seconds"] == pytest.approx(16) for row in rows)


@pytest.mark.parametrize("address", ["localhost:8000", "127.0.0.1:1/v1", "[::1]:80"])
def test_an_address_without_its_scheme_is_not_taken_for_a_model(address, capsys):
    assert main(["generate", address, "hi"]) == 1
    assert f"needs its scheme: http://{address}" in capsys.readouterr().err
