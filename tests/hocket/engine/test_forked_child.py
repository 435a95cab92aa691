import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, os, sys
from hocket import Engine, EngineConfig, SamplingParams

async def main():
    async with Engine(EngineConfig(sys.argv[1], executor="local", device="cpu")) as engine:
        if not (child := os.fork()):
            sys.exit(7)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        (result,) = await engine.complete([[5]], SamplingParams(max_tokens=3, ignore_eos=True))
        print(status, len(result.token_ids), (await engine.stats()).migrations)

asyncio.run(main())
"""


@pytest.mark.exhaustive
def test_a_child_that_exits_inside_the_block_leaves_the_engine_serving(llama):
    output = subprocess.check_output([sys.executable, "-c", PROGRAM, llama], text=True, timeout=240)
    assert output == "7 3 0\n"
