"""Which tables `recsys train` puts in host memory."""

import pytest

from recsys_tools import memory_cap
from recsys_tools._common import memory
from recsys_tools.errors import UserError
from recsys_tools.train.placement import FreeMemory, place_tables
from recsys_tools.train.tables import Feature, Table

GB, MILLION = 10**9, 10**6
SIZES = {"small": 1000, "items": 10 * MILLION, "users": 100 * MILLION}  # 5.1 and 51 GB.


def place(on_gpu, on_host=200 * GB, hosts="a", group_size=1, may_spill=True, is_dynamic=False):
    memory = [FreeMemory(host, on_host, on_gpu) for host in hosts]
    tables = [Table(rows, [Feature(name, "id", name)], is_dynamic) for name, rows in SIZES.items()]
    return place_tables(tables, 128, group_size, memory, may_spill)


@pytest.mark.parametrize(
    ("on_gpu", "spilled"),
    [(80 * GB, []), (None, []), (40 * GB, ["users"]), (10 * GB, ["users", "items", "small"])],
)
def test_the_largest_go_first_and_the_cache_takes_the_remaining_memory(on_gpu, spilled):
    placement = place(on_gpu)
    assert (placement.on_host, bool(placement.notice)) == (spilled, bool(spilled))
    if spilled:
        shares = {name: placement.cache_load_factor if name in spilled else 1 for name in SIZES}
        taken = sum(512 * SIZES[name] * shares[name] for name in SIZES)
        assert 0.55 * on_gpu < taken < 0.8 * on_gpu


def test_only_a_rank_whose_own_tables_do_not_fit_spills():
    placement = place(10 * GB, hosts="aa", group_size=2)
    assert placement.owners == {"users": 0, "items": 1, "small": 0}
    assert placement.on_host == ["users", "small"]
    assert place(10 * GB, may_spill=False).on_host == []


def test_replicas_on_one_host_need_its_memory_twice():
    assert place(40 * GB, 60 * GB, hosts="ab").on_host == ["users"]
    with pytest.raises(UserError, match=r"need 95\.37 GB of host memory, and 55\.88 GB is free"):
        place(40 * GB, 60 * GB, hosts="aa")


def test_tables_whose_cache_index_alone_is_too_large_are_refused():
    with pytest.raises(UserError, match="too many rows"):
        place(2 * GB)
    assert place(5 * GB).on_host
    with pytest.raises(UserError, match="too many rows"):
        place(5 * GB, is_dynamic=True)  # Its map of ids takes another 2.6 GB.


@pytest.mark.parametrize(
    ("own", "limit", "stat"),
    [
        ("0::/job/rank", "job/memory.max", "anon 300\nfile 600\nshmem 100\nanon_thp 50"),
        (
            "4:memory:/job/rank",
            "memory/job/memory.limit_in_bytes",
            "shmem 40\ntotal_cache 600\ntotal_rss 300\ntotal_shmem 100",
        ),
    ],
)
def test_free_memory_in_a_cgroup_is_what_its_limit_leaves(own, limit, stat, tmp_path, monkeypatch):
    (file := tmp_path / limit).parent.mkdir(parents=True)
    file.write_text("1000\n")
    file.with_name("memory.stat").write_text(stat)
    (tmp_path / "own").write_text(own)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "own")
    assert memory_cap.available_bytes() == 600
