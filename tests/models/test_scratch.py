import subprocess
import sys

from hocket.models.scratch import Scratch


def run(script, folder):
    preamble = "import os, sys; from hocket.models.scratch import Scratch; s = Scratch(sys.argv[1])"
    command = [sys.executable, "-c", f"{preamble}\n{script}", str(folder)]
    return subprocess.run(command, capture_output=True, text=True).stdout


def test_the_next_start_removes_only_what_a_killed_process_left(tmp_path):
    users = tmp_path / "hocket-clone"
    users.mkdir()
    with Scratch(str(tmp_path)) as held:
        run("os.kill(os.getpid(), 9)", tmp_path)
        assert len(list(tmp_path.iterdir())) == 3
        with Scratch(str(tmp_path)) as new:
            assert set(tmp_path.iterdir()) == {users, held, new}
    assert list(tmp_path.iterdir()) == [users]


def test_a_forked_child_leaves_its_parents_folder(tmp_path):
    script = "os.fork() or sys.exit()\nos.wait()\nprint(s.path.exists())"
    assert run(script, tmp_path) == "True\n"
    assert not list(tmp_path.iterdir())
