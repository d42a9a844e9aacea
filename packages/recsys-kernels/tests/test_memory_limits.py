"""The check of host memory, against made-up /proc and cgroup files."""

import os

import pytest

from recsys_kernels import TableBatchedEmbeddingBags
from recsys_kernels._common import memory

from .kit import triton_on_cpu

MIB = 2**20
NO_V1_LIMIT = 2**63 - 4096
V1, V2 = "7:cpu:/other\n4:memory,hugetlb:/job/step\n0::/\n", "0::/job/step\n"


def build(device="cpu"):
    """Build a module whose host table and Adagrad state take 4 MiB together."""
    with triton_on_cpu():
        specs = [(MIB // 16, 8, "managed", "cpu")]
        return TableBatchedEmbeddingBags(specs, optimizer="exact_adagrad", device=device)


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "self/cgroup")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}".strip() + "\n")

    return write


@pytest.mark.parametrize(
    ("membership", "others", "limit"),
    [
        (V2, {"job/memory.max": "max"}, "job/step/memory.max"),
        (V2, {"job/step/memory.max": 64 * MIB}, "job/memory.max"),
        (V2, {}, "memory.max"),
        (
            V1,
            {"memory/job/step/memory.limit_in_bytes": NO_V1_LIMIT},
            "memory/job/memory.limit_in_bytes",
        ),
        (V1, {}, "memory/memory.limit_in_bytes"),
    ],
    ids=["v2", "v2 parent", "v2 container", "v1 parent", "v1 container"],
)
def test_a_cgroup_must_fit_every_local_ranks_tables(host, monkeypatch, membership, others, limit):
    host({"self/cgroup": membership, **others, limit: 4 * MIB - 1})
    with pytest.raises(MemoryError, match="GiB, and the cgroup"):
        build()
    host({limit: 8 * MIB})
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    build()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    on_meta = build("meta")
    with pytest.raises(MemoryError, match="on each of this host's 3 ranks, and the cgroup"):
        on_meta.to_empty(device="cpu")


@pytest.mark.parametrize(
    ("files", "name", "content"),
    [
        (
            {"self/cgroup": V2, "memory.max": 9 * MIB},
            "memory.stat",
            "anon {0}\nshmem {0}\nfile {1}",
        ),
        (
            {"self/cgroup": V1, "memory/memory.limit_in_bytes": 9 * MIB},
            "memory/memory.stat",
            "rss 0\ntotal_cache {1}\ntotal_rss {0}\ntotal_rss_huge {0}\ntotal_shmem {0}",
        ),
        ({}, "meminfo", "MemFree:   1 kB\nMemAvailable:   {2} kB"),
    ],
    ids=["v2", "v1", "host"],
)
def test_memory_in_use_counts_and_the_file_cache_does_not(host, files, name, content):
    host({**files, name: content.format(2 * MIB, 5 * MIB, 5 * 1024)})
    build()
    host({name: content.format(3 * MIB, 0, 3 * 1024)})
    with pytest.raises(MemoryError, match="free of"):
        build()


def test_the_host_must_fit_every_local_ranks_tables(host, monkeypatch):
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(total // (4 * MIB) + 1))
    with pytest.raises(MemoryError, match="ranks, and this host has"):
        build()
