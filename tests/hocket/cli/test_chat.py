"""`hocket chat`, with a person's keys on a terminal, and from a script."""

import os
import pty
import select
import subprocess
import sys
import termios
from contextlib import contextmanager

import pytest

from hocket.cli.main import main
from tests.support.checkpoints import edited

# It repeats the conversation. To "more" it replies without end, and to "think" not at all.
WITH_A_PARROT = """
import asyncio, contextlib, sys, types
from hocket.cli import main, text

async def chat(messages, params):
    said = messages[-1]["content"]
    try:
        if said == "think":
            print("thinking", file=sys.stderr)
        else:
            heard = "|".join(message["content"] for message in messages)
            yield types.SimpleNamespace(text=f"<{heard}>")
        if said in ("more", "think"):
            await asyncio.Event().wait()
    except asyncio.CancelledError:
        print("aborted", file=sys.stderr)
        raise

text.opened = lambda _: contextlib.nullcontext(types.SimpleNamespace(chat=chat))
sys.exit(main.main(["chat", "http://unused"]))
"""
CTRL_C = b"\x03"
CTRL_D = b"\x04"
UP = b"\x1b[A"


class Terminal:
    def __init__(self, keyboard, process):
        self.keyboard = keyboard
        self.process = process
        self._unread = b""

    def press(self, keys, then):
        """What is shown up to `then`."""
        os.write(self.keyboard, keys)
        while then not in self._unread:
            assert select.select([self.keyboard], [], [], 120)[0], self._unread
            self._unread += os.read(self.keyboard, 1 << 16)
        shown, _, self._unread = self._unread.partition(then)
        return shown.decode(errors="replace")

    def send(self, keys):
        """What is shown up to the next prompt."""
        return self.press(keys, b"\n> ")


@contextmanager
def terminal(*arguments, **environment):
    keyboard, device = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "LC_ALL": "C.UTF-8"} | environment
    command = ["setsid", "--ctty", sys.executable, *arguments]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], device)
    with subprocess.Popen(command, env=environment, **streams) as process:
        try:
            chat = Terminal(keyboard, process)
            chat.press(b"", b"Ctrl-D leaves.")
            chat.send(b"")
            yield chat
        finally:
            process.kill()
            os.close(device)
            os.close(keyboard)


def test_ctrl_c_stops_a_reply_and_then_the_chat():
    with terminal("-c", WITH_A_PARROT) as chat:
        chat.press(b"think\r", b"thinking")
        assert "aborted" in chat.send(CTRL_C)
        chat.press(b"more\r", b"<more>")
        assert "aborted" in chat.send(CTRL_C)
        assert "<more|<more>|next>" in chat.send(b"next\r")
        os.write(chat.keyboard, CTRL_C)
        assert chat.process.wait(30) == 130
        assert termios.tcgetattr(chat.keyboard)[3] & termios.ECHO


@pytest.mark.parametrize("errors", ["strict", "surrogateescape"])
def test_the_up_arrow_recalls_and_a_line_that_is_not_utf_8_is_left_out(errors):
    with terminal("-c", WITH_A_PARROT, PYTHONIOENCODING=f"utf-8:{errors}") as chat:
        assert "<naïve>" in chat.send("naïve\r".encode())
        chat.send(b"/clear\r")
        assert "<naïve!>" in chat.send(UP + UP + b"!\r")
        assert "is not UTF-8" in chat.send(b"a \xff b\r")
        assert "<naïve!|<naïve!>|next>" in chat.send(b"next\r")
        chat.send(b"caf\xe9 au lait\r")  # readline drops a character that is cut short.
        os.write(chat.keyboard, CTRL_D)
        assert chat.process.wait(30) == 0


def test_a_script_goes_on_past_a_line_that_is_not_utf_8_and_is_told():
    command = [sys.executable, "-c", WITH_A_PARROT]
    done = subprocess.run(command, input=b"caf\xe9\nnext\n", capture_output=True)
    assert (done.returncode, done.stdout) == (1, b"<next>\n")
    assert b"line 1 is not UTF-8" in done.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("executor", ["local", "ray"])
def test_an_engine_outlives_ctrl_c(llama, tmp_path, executor):
    model = edited(llama, tmp_path / "model", max_position_embeddings=65536, eos_token_id=None)
    flags = ["--executor", executor, "--device", "cpu", "--temperature", "0"]
    with terminal("-m", "hocket", "chat", model, *flags, RAY_ADDRESS="local") as chat:
        for _ in range(3):
            chat.press(b"hi\r", b"\n")
            assert select.select([chat.keyboard], [], [], 60)[0]
            assert "failed" not in chat.send(CTRL_C)
        os.write(chat.keyboard, CTRL_D)
        assert chat.process.wait(60) == 0


def test_a_model_with_no_template_is_refused_before_it_loads(llama, tmp_path, capsys):
    model = edited(llama, tmp_path / "model", "tokenizer_config.json", drop=["chat_template"])
    (tmp_path / "model" / "chat_template.jinja").unlink(missing_ok=True)
    assert main(["chat", model]) == 1
    shown = capsys.readouterr().err
    assert "has no chat template" in shown and "Loading" not in shown
