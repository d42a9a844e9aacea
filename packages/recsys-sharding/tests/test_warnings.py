"""Mistakes that change results without an error are told once, and nothing else is."""

from unittest import mock

import torch
from torchrec import KeyedJaggedTensor

from recsys_sharding import ReplicaSync
from recsys_sharding._sync import syncer
from testkit.logs import logged

from . import table_kit as tk


def warnings_of(words, action):
    with logged("recsys_sharding") as ours, logged("recsys_kernels") as kernels:
        action()
    return [text for record in ours + kernels if words in (text := record.getMessage())]


def stray_weights(kind):
    def told(model, weights, other=1.0):
        ids, keys = torch.tensor([1, 2, 3]), ["whole", "rows", "other"]
        scales = torch.tensor([*weights, other])
        batch = KeyedJaggedTensor(keys, ids, scales, torch.ones(3, dtype=torch.int32))
        return warnings_of("not weighted", lambda: [model(batch.to(model.device)) for _ in "12"])

    for wrapper, group, fast in (("ours", 2, False), ("ours", 2, True), ("stock 1d", 4, True)):
        model = tk.shard(kind, tk.Tables(["whole", "rows"]), wrapper, group, fast)
        with torch.no_grad():
            assert not told(model, [1.0, 1.0], other=0.5)
            (message,) = told(model, [1.0, 0.5])
            assert "['rows']" in message
            assert not told(model, [2.0, 0.5])
    for module in (tk.Tables(["whole", "rows"], weighted=True), tk.Tables(["whole", "rows"], None)):
        with torch.no_grad():
            assert not told(tk.shard(kind, module), [2.0, 0.5])


def test_weights_for_an_unweighted_table(ranks):
    ranks.run(stray_weights)


@mock.patch.object(syncer, "_QUIET_PASSES", 3)
def no_sync(kind):
    def told(model, steps, after=list):
        def train():
            for _ in range(steps):
                tk.step(model, tk.own_bags())
                after()

        return len(warnings_of("with no sync", train))

    def tables():
        return tk.Tables(["rows", "whole"])

    model = tk.shard(kind, tables())
    assert told(model, 3) == 0
    model.sync()
    assert told(model, 5, model.maybe_sync) == 0
    with torch.no_grad():
        batch = tk.batch_of(model.module.names, tk.own_bags()).to(model.device)
        assert not warnings_of("with no sync", lambda: [model(batch) for _ in range(5)])
    assert told(model, 9) == 1

    assert told(tk.shard(kind, tables(), group=4), 5) == 0
    assert told(tk.shard(kind, tables().requires_grad_(False)), 5) == 0
    rarely = tk.shard(kind, tables(), sync_every=4)
    assert (told(rarely, 8), told(rarely, 1)) == (0, 1)

    stock = tk.shard(kind, tables(), "stock 2d")
    replicas = ReplicaSync(stock)
    assert (told(stock, 5, replicas.sync), told(stock, 5)) == (0, 1)


def test_replicas_that_are_never_synced(gloo):
    gloo.run(no_sync)
