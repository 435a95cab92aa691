"""The launcher of servers that are to be measured."""

import socket
from pathlib import Path

import pytest

from hocket.bench import server


def test_a_free_port_is_none_that_linux_hands_out_by_itself():
    first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    if first < 32_768:
        pytest.skip("this machine's range is wider than the usual one")
    assert not any(first <= server.free_port() <= last for _ in range(50))


def test_a_port_in_use_is_never_chosen(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(server, "_PORTS", [taken.getsockname()[1]])
        with pytest.raises(RuntimeError, match="no free port"):
            server.free_port()
