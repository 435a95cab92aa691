import fcntl
import os
import subprocess
import sys

from hocket.models.weights.scratch import Scratch


def run(script, folder):
    preamble = "import os, sys; from hocket.models.weights.scratch import Scratch\n"
    preamble += "s = Scratch(sys.argv[1])"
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


def test_another_machine_leaves_a_held_folder(tmp_path, monkeypatch):
    """As under NFS, a lock on a folder always succeeds, and one on a file needs write access."""
    flock = fcntl.flock

    def across_machines(file, operation):
        if not os.path.isdir(file if isinstance(file, int) else file.fileno()):
            assert fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", across_machines)
    with Scratch(str(tmp_path)) as held, Scratch(str(tmp_path)):
        assert held.exists()


def test_a_forked_child_leaves_its_parents_folder(tmp_path):
    script = "os.fork() or sys.exit()\nos.wait()\nprint(s.path.exists())"
    assert run(script, tmp_path) == "True\n"
    assert not list(tmp_path.iterdir())
