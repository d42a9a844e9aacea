"""The host collectives, against plain computations, and when ranks are slow, dead or exiting."""

import contextlib
import functools
import operator
import os
import random
import signal
import sys
import threading
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist
import torch.multiprocessing as mp

from recsys_pipeline import _agreement
from recsys_pipeline._agreement import agreement_among
from recsys_pipeline._common import channel, gloo
from recsys_pipeline._graphs import attempts
from testkit.logs import logged
from testkit.ranks import Ranks, each_scenario, scenarios_in


@pytest.fixture(scope="module")
def seven():
    with Ranks("cpu", 7, timeout=60) as ranks:
        yield ranks


def start_any(ranks, shared):
    """Start a collective that `shared` picks. Return a function for its result, and the answer."""
    rank, size = ranks.rank, ranks.size
    rows = [[shared.randrange(-9, 2**62) for _ in range(size)] for _ in range(shared.randrange(4))]
    own, source = [row[rank] for row in rows], shared.randrange(size)
    match shared.randrange(8):
        case 0 | 1:
            return ranks.vote(*own).result, list(map(max, rows))
        case 2 | 3:
            sent = [[value + rank for value in row] for row in rows]
            return ranks.all_to_all(sent), [[value + r for r in range(size)] for value in own]
        case 4:
            found, answer = ranks.union(*own), [functools.reduce(operator.or_, r) for r in rows]
        case 5:
            found, answer = ranks.everyone(rank != source or not rows), not rows
        case 6:
            found, answer = ranks.gather(rank * source), [r * source for r in range(size)]
        case 7:
            answer = shared.randbytes(shared.choice([0, 10, channel._BUFFER_BYTES]))
            found = ranks.broadcast(answer if rank == source else None, source)
    return lambda: found, answer


def check_overlapping_groups_of_any_size_whenever_each_rank_waits(_kind):
    members = [[5, 6], [0, 2, 4], [1, 2, 3, 6], [0, 1, 3, 4, 5], range(1, 7), range(7)]
    groups = [dist.new_group(list(ranks)) for ranks in members]
    groups.append(dist.new_group(list(range(7))))
    own, started = random.Random(dist.get_rank()), []
    for step in range(400):
        shared = random.Random(step)
        if isinstance(group := shared.choice(groups), dist.ProcessGroup):
            started.append(start_any(agreement_among(group), shared))
        time.sleep(0.02 * (own.random() < 0.02))
        while started and own.random() < 0.4:
            result, answer = started.pop(own.randrange(len(started)))
            assert own.random() < 0.2 or result() == answer
    assert all(result() == answer for result, answer in started)


def check_a_vote_ends_while_the_others_are_busy_elsewhere(_kind):
    ranks = agreement_among(dist.group.WORLD)
    for waiter in (0, 3):
        votes = [ranks.vote(ranks.rank + i) for i in range(3)]
        if ranks.rank == waiter:
            assert [vote.result() for vote in votes] == [[6], [7], [8]]
        dist.barrier()


def check_waiting_for_a_vote_does_not_wait_for_a_later_one(_kind):
    ranks = agreement_among(dist.group.WORLD)
    first = ranks.vote(ranks.rank)
    second = ranks.vote(1) if ranks.rank % 2 else None
    assert first.result() == [6]
    dist.barrier()
    assert (second or ranks.vote(0)).result() == [1]


def check_a_step_sends_one_message_in_each_of_three_rounds(_kind):
    ranks, send = agreement_among(dist.group.WORLD), channel._Peers.send
    with mock.patch.object(channel, "_TICK_SECONDS", 0.5):  # So that no thread steps in.
        ranks.everyone(True)
        time.sleep(0.2)
        with mock.patch.object(channel._Peers, "send", autospec=True, side_effect=send) as sends:
            vote, sizes = ranks.vote(1), ranks.all_to_all([[0] * 7])
            assert (ranks.union(1), vote.result(), sizes()) == ([1], [1], [[0] * 7])
    assert sends.call_count == 3


def check_a_long_wait_warns_once_and_goes_on(_kind):
    ranks = agreement_among(dist.group.WORLD)
    with mock.patch.object(_agreement, "_WARN_AFTER", timedelta(seconds=0.3)), logged() as records:
        time.sleep(1.5 * (ranks.rank == 0))
        assert ranks.vote(ranks.rank).result() == [6]
    assert ranks.rank == 0 or len(records) == 1


@each_scenario(scenarios_in(sys.modules[__name__]))
def test_scenario(seven, scenario):
    seven.run(scenario)


def alone(_kind):
    ranks = agreement_among(dist.group.WORLD)
    assert (ranks.vote(3).result(), ranks.union(5), ranks.gather(2)) == ([3], [5], [2])
    assert "host collectives" not in [thread.name for thread in threading.enumerate()]


def test_one_rank_starts_no_thread():
    with Ranks("cpu", 1) as one:
        one.run(alone)


def with_a_slow_capture(_kind):
    dist.barrier()  # The ranks may start further apart than the timeout.
    ranks = agreement_among(dist.new_group(timeout=timedelta(seconds=2)))
    capture = functools.partial(time.sleep, 3 * (ranks.rank == 0))
    assert attempts.on_every_rank(capture, ranks, compiles=ranks.rank == 0) is None
    with pytest.raises(RuntimeError) if ranks.rank else contextlib.suppress(RuntimeError):
        attempts.on_every_rank(capture, ranks)


def test_a_capture_may_outlast_the_timeout_only_if_some_rank_compiles():
    with Ranks("cpu", 2, timeout=60) as two:
        two.run(with_a_slow_capture)


def in_three_worlds(_kind, folder):
    rank, old = dist.get_rank(), []
    for attempt in range(3):
        pair = dist.new_group([attempt, (attempt + 1) % 3])
        if isinstance(pair, dist.ProcessGroup):  # The third rank has opened nothing.
            assert agreement_among(pair).gather(1) == [1, 1]
        assert agreement_among(dist.group.WORLD).gather(rank) == [0, 1, 2]
        old += [dist.group.WORLD] * attempt
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{folder}/{attempt}", rank=rank, world_size=3)


def test_a_subset_needs_no_other_rank_and_the_world_may_be_made_again(tmp_path):
    with Ranks("cpu", 3, timeout=60) as three:
        three.run(in_three_worlds, tmp_path)


def with_a_dead_rank(_kind):
    ranks = agreement_among(dist.group.WORLD)
    ranks.everyone(True)
    dist.barrier()
    if ranks.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    ranks.vote(1)
    ranks.union(1)


def test_every_rank_raises_at_once_if_one_dies():
    with Ranks("cpu", 8, timeout=120) as ranks:  # Ranks 4 and 6 have no link to rank 1.
        for rank, call in enumerate(ranks.submit(with_a_dead_rank)):
            assert rank == 1 or "by peer" in str(call.exception(30))


def with_a_stuck_rank(_kind):
    dist.barrier()  # The ranks may start further apart than the timeout.
    groups = [dist.new_group(timeout=timedelta(seconds=2)) for _ in range(2)]
    ranks = agreement_among(groups[0])
    if ranks.rank == 0:
        with pytest.raises(RuntimeError, match=r"(?i)timeout"):
            agreement_among(groups[1])
        for _ in range(2):
            with pytest.raises(RuntimeError, match="Timed out"):
                ranks.everyone(True)


def test_a_wait_ends_at_the_groups_own_timeout():
    with Ranks("cpu", 2, timeout=30) as two:
        two.run(with_a_stuck_rank)


def out_of_step(_kind):
    ranks = agreement_among(dist.group.WORLD)
    with pytest.raises(RuntimeError, match=r"different collectives|by peer"):
        ranks.union(*[1] * (1 + ranks.rank))


def test_ranks_that_are_out_of_step_raise():
    with Ranks("cpu", 2, timeout=30) as two:
        two.run(out_of_step)


def leave_votes_behind(rank, folder, is_joined):
    channel._EXIT_SECONDS = 60 if is_joined else 0.5
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    ranks = agreement_among(dist.group.WORLD)
    if is_joined and rank == 0:
        time.sleep(0.5)
        assert ranks.vote(rank).result() == [2]
    elif is_joined or rank == 0:
        ranks.vote(rank)
    else:
        time.sleep(120)
    if rank == 1:
        dist.destroy_process_group()


@pytest.mark.parametrize("is_joined", [True, False])
def test_a_rank_exits_cleanly_with_a_vote_in_flight(tmp_path, monkeypatch, is_joined):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # Forked ranks would skip Python's finalization.
    processes = mp.spawn(leave_votes_behind, (tmp_path, is_joined), 3, join=False).processes
    try:
        for process in processes if is_joined else processes[:1]:
            process.join(100)
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("eth", "eth10"),
        ("=eth1", "eth1"),
        ("ib,eth", "eth10"),
        ("bond,ib,", "ib0"),
        ("^lo,docker", "eth10"),
        ("^=lo,docker,eth10", "docker0"),
        ("=eth", None),
    ],
)
def test_nccls_syntax(pattern, expected):
    assert gloo._first_match(pattern, ["lo", "docker0", "eth10", "eth1", "ib0"]) == expected


def test_gloos_own_variable_comes_first(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "=lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "first,second")
    assert gloo.interface() == "first"
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    assert gloo.interface() == "lo"
    monkeypatch.delenv("NCCL_SOCKET_IFNAME")
    assert gloo.interface() is None


def on_nccls_interface(_kind):
    del os.environ["GLOO_SOCKET_IFNAME"]
    os.environ["NCCL_SOCKET_IFNAME"] = "missing,lo"
    before, backend = dict(os.environ), dist.ProcessGroupGloo
    with mock.patch.object(backend, "create_device", wraps=backend.create_device) as create:
        assert agreement_among(dist.group.WORLD).gather(1) == [1, 1]
    assert create.call_args.kwargs["interface"] == "lo"
    assert dict(os.environ) == before


def test_the_backend_binds_to_nccls_interface():
    with Ranks("cpu", 2, timeout=60) as two:
        two.run(on_nccls_interface)
