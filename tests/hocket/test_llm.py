"""`LLM` gives `Engine`'s results to code that blocks."""

import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from hocket import LLM, CheckpointError, EngineError, InvalidRequestError, SamplingParams
from hocket.runtime.devices.memory import DeviceMemory
from tests.support import reference

GREEDY = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)
LONG = SamplingParams(max_tokens=200, n=64, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hi"}]


def start(model):
    return LLM(model, executor="local", dtype="float32", kv_cache_tokens=1024, max_model_len=256)


@pytest.fixture(scope="module")
def llm(llama):
    with start(llama) as llm:
        yield llm


def is_greedy(llama, result):
    rows = reference.logits(llama, result.prompt_token_ids + result.token_ids)
    return rows[-7:-1].argmax(1).tolist() == result.token_ids


def test_results_are_the_references_in_order_with_a_bar(llm, llama, capsys):
    results = llm.generate(iter([[5, 6], [7, 8, 9]]), GREEDY)
    assert [result.prompt_token_ids for result in results] == [[5, 6], [7, 8, 9]]
    assert all(is_greedy(llama, result) for result in results)
    assert "2/2" in capsys.readouterr().err
    llm.generate("quiet", GREEDY, progress=False)
    assert capsys.readouterr().err == ""


def test_one_prompt_of_any_form_gives_a_list_of_one(llm):
    embeds = np.ones((3, llm.info.hidden_size), np.float32)
    for prompt in "text", [5, 6], np.array([5, 6]), torch.tensor([5, 6]), embeds, HELLO:
        assert len(llm.generate(prompt, GREEDY)) == 1
    assert len(llm.generate(torch.tensor([[5, 6], [7, 8], [9, 10]]), GREEDY)) == 3
    assert llm.generate([]) == []
    assert len(llm.chat(HELLO, GREEDY)) == 1
    assert len(llm.chat([HELLO, HELLO], GREEDY)) == 2
    assert len(llm.embed("text")) == 1
    with pytest.raises(InvalidRequestError, match="messages"):
        llm.chat(["text"])


def test_a_failed_prompt_holds_its_error(llm):
    bad, good = llm.complete([[10**9], [5]], GREEDY, return_exceptions=True)
    assert isinstance(bad, InvalidRequestError)
    assert len(good.token_ids) == 6


async def test_it_works_from_threads_and_inside_a_running_loop(llm, llama):
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda first: llm.generate([first, 9], GREEDY)[0], range(5, 13))
        assert all(is_greedy(llama, result) for result in results)
    assert is_greedy(llama, llm.generate([5], GREEDY)[0])


def test_an_interrupt_aborts_the_call_and_leaves_the_engine(llm):
    def interrupt(*_):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        llm.generate([[5], [6]], [GREEDY, LONG], progress=interrupt)
    llm.generate([5], GREEDY)
    assert llm.stats().waiting == 0


def test_an_interrupted_sleep_has_ended_when_the_interrupt_arrives(llm, monkeypatch, caplog):
    release = DeviceMemory.release

    def interrupted(*args):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        release(*args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DeviceMemory, "release", interrupted)
        llm.sleep()
    assert (llm.sleeping, llm.ready) == (1, False)
    threading.Timer(0.1, llm.wake_up).start()
    assert llm.generate([5], GREEDY)
    assert "another thread wakes it" in caplog.text


def test_a_callback_that_would_deadlock_is_refused(llm):
    with pytest.raises(EngineError, match="callback"):
        llm.generate([5], GREEDY, progress=lambda *_: llm.stats())


def test_a_generator_of_tensors_runs_on_the_callers_thread(llm, llama):
    threads = set()

    def tensors(fail):
        for entry in reference.model(llama).named_parameters():
            threads.add(threading.current_thread())
            yield entry
        if fail:
            raise KeyError("the trainer's own")

    before = llm.weights.number
    with pytest.raises(KeyError, match="trainer's own"):
        llm.update_weights(tensors(fail=True))
    assert llm.update_weights(tensors(fail=False)) == before + 1
    assert threads == {threading.current_thread()}
    with pytest.raises(InvalidRequestError, match="no tensor other"):
        llm.update_weights(iter([("other", torch.ones(1))]))


def test_a_start_that_fails_raises(tmp_path):
    with pytest.raises(CheckpointError):
        start(tmp_path)
    with pytest.raises(TypeError, match="tensor_paralel_size"):
        LLM("model", tensor_paralel_size=2)


def test_closing_ends_other_threads_calls(llama):
    llm = start(llama)
    began = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(
            llm.generate, [[5], [6]], [GREEDY, LONG], progress=lambda *_: began.set()
        )
        began.wait()
        llm.close()
        assert isinstance(call.exception(), EngineError)
    llm.close()
    with pytest.raises(EngineError, match="closed"):
        llm.stats()


def test_it_closes_when_nothing_refers_to_it(llama):
    before = set(threading.enumerate())
    llm = start(llama)
    (thread,) = (each for each in set(threading.enumerate()) - before if each.name == "hocket")
    del llm
    gc.collect()
    assert not thread.is_alive()


@pytest.mark.exhaustive
def test_a_script_that_never_closes_it_exits_cleanly(llama):
    code = f"""
import os
from hocket import LLM, EngineError
llm = LLM({llama!r})
if not os.fork():
    try:
        llm.stats()
    except EngineError as error:
        print(error)
    raise SystemExit
os.wait()
print(len(llm.generate("Hi", progress=False)))
"""
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=environment
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "forked" in done.stdout
    assert done.stdout.endswith("1\n")
