"""What the log says of a replica's start, its failure and its return."""

import logging
import re

from hocket.runtime.log import ModelLog
from tests.support.engines import across_a_kill, greedy, prompt, running


async def test_a_start_is_summed_up_in_one_lasting_line(llama, caplog):
    caplog.set_level("INFO", "hocket")
    settings = {"served_model_name": "tiny", "kv_cache_tokens": 2048, "max_model_len": 128}
    async with running(llama, **settings):
        pass
    (summary,) = [record for record in caplog.records if getattr(record, "lasting", False)]
    assert summary.levelname == "INFO"
    assert re.fullmatch(
        r"tiny: Replica 0 has [\d.]+ MiB of weights and a KV pool of 2,048 tokens in [\d.]+ MiB, "
        r"with [\d.]+ .iB left on the host; max_model_len is 128, and 16 sequences run at once",
        summary.getMessage(),
    )


async def test_a_failure_and_the_return_are_a_line_each_and_count_as_a_restart(llama, caplog):
    caplog.set_level("DEBUG", "hocket")
    async with running(llama, served_model_name="tiny") as engine:
        assert (await engine.stats()).replica_restarts == 0
        await across_a_kill(engine, engine.generate(prompt(5), greedy(200)))
        assert (await engine.stats()).replica_restarts == 1
    failed, trace, back = [each for each in caplog.records if each.name.endswith(".supervisor")]
    assert [each.levelname for each in (failed, trace, back)] == ["WARNING", "DEBUG", "INFO"]
    assert re.fullmatch(r"tiny: Replica 0 failed: .+", failed.getMessage())
    assert not failed.exc_info
    assert "Traceback" in trace.getMessage()
    assert re.fullmatch(r"tiny: Replica 0 serves again, after [\d.]+ s", back.getMessage())


def test_a_cause_of_many_lines_and_any_name_make_one_line(caplog):
    ModelLog(logging.getLogger("hocket"), "100%s").warning("failed: %s", "out of\n  memory")
    assert caplog.messages == ["100%s: failed: out of memory"]
