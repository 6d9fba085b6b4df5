import os

import pytest

import kvcache as kv
from kvcache._util import machine

GIB = 1 << 30


@pytest.mark.parametrize(
    ("memberships", "files", "memory", "processors"),
    [
        ("0::/", {"memory.max": GIB, "cpu.max": "150000 100000"}, GIB, 2),
        (
            "0::/slurm/job_7/step_0",
            {"slurm/job_7/memory.max": GIB, "slurm/job_7/step_0/memory.max": "max"}
            | {"slurm/cpu.max": "400000 100000", "slurm/job_7/cpu.max": "max 100000"}
            | {"slurm/job_8/memory.max": 1},
            GIB,
            4,
        ),
        (
            "4:memory:/docker/1f\n3:cpuset:/\n2:cpu,cpuacct:/docker/1f",
            {"memory/memory.limit_in_bytes": GIB}
            | {"cpu,cpuacct/cpu.cfs_quota_us": 50_000, "cpu,cpuacct/cpu.cfs_period_us": 100_000},
            GIB,
            1,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100_000}, 64 * GIB, 32),
        (None, {}, 64 * GIB, 32),
    ],
    ids=["Docker", "Slurm", "Docker with version 1", "no limit", "not Linux"],
)
def test_control_groups_limit_a_cache(
    memberships, files, memory, processors, tmp_path, monkeypatch
):
    for name, text in {**files, **({"own": memberships} if memberships else {})}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 64, "SC_PAGE_SIZE": GIB}.get)
    assert (machine.memory(), machine.processors()) == (memory, processors)
    assert kv.Cache([kv.Attention(1, 32)], 8)._tensors.threads == processors
    with pytest.raises(kv.InvalidInputError, match=f"this machine has {memory // GIB}.0 GiB"):
        kv.Cache([kv.Attention(1, 32)], memory // 128)
