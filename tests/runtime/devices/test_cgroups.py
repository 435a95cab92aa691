import os
import subprocess
import sys

import pytest
import torch

from hocket.runtime.devices import cgroups
from hocket.runtime.devices.device import open_device

MIB = 1 << 20
VERSION_2 = {
    "cpu.max": "250000 100000",
    "memory.max": 100 * MIB,
    "memory.current": 90 * MIB,
    "memory.stat": f"anon {60 * MIB}\nactive_file {10 * MIB}\ninactive_file {20 * MIB}",
}
VERSION_1 = {
    "cpu/cpu.cfs_quota_us": 250000,
    "cpu/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 100 * MIB,
    "memory/memory.usage_in_bytes": 90 * MIB,
    "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {30 * MIB}",
}


@pytest.fixture
def contain(tmp_path, monkeypatch):
    def contain(membership, files):
        for name, content in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
        monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)

    return contain


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", VERSION_2),
        (
            "0::/job/step",
            {f"job/{name}": content for name, content in VERSION_2.items()}
            | {"job/step/cpu.max": "max 100000", "job/step/memory.max": "max"},
        ),
        ("4:memory:/docker/a:b\n2:cpu,cpuacct:/docker/a:b\n0::/", VERSION_1),
    ],
)
def test_the_tightest_limit_of_any_enclosing_group_holds(contain, membership, files):
    contain(membership, files)
    assert [cgroups.limit_threads(threads) for threads in (1, 64)] == [1, 2]
    assert cgroups.limit_threads(64, neighbours=4) == 1
    assert cgroups.available_memory() == 40 * MIB


def test_without_limits_the_hosts_figures_stand(contain):
    unlimited = {"cpu/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": 2**63 - 4096}
    contain("4:memory:/\n2:cpu:/", VERSION_1 | unlimited)
    assert cgroups.limit_threads(64) == 64
    assert 40 * MIB < cgroups.available_memory() < 2**50


def test_a_device_takes_its_threads_and_its_pool_from_the_limits(contain):
    import numba

    before = torch.get_num_threads()
    contain("0::/", VERSION_2 | {"cpu.max": "50000 100000"})
    try:
        device = open_device("cpu", "float32", None)
        assert torch.get_num_threads() == numba.get_num_threads() == 1
        assert device.kv_bytes(1 << 40, 0.9) == 20 * MIB
    finally:
        contain("0::/", {"cpu.max": "max 100000"})
        open_device("cpu", "float32", before)


@pytest.mark.exhaustive
@pytest.mark.parametrize("threads", [1, None])
def test_one_thread_stays_one_once_numba_has_started(threads):
    code = f"""if True:
        import numba, torch
        from hocket.runtime.devices.device import open_device
        torch.set_num_threads({3 if threads else 1})
        ops = open_device("cpu", "float32", {threads}).ops
        ops.gate(torch.ones(100, 8))
        assert torch.get_num_threads() == numba.get_num_threads() == 1
    """
    environment = os.environ | {"NUMBA_NUM_THREADS": "4"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
