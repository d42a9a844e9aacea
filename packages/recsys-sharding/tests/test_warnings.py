"""Mistakes that change results without an error log one warning, and correct programs log none."""

from unittest import mock

import torch

from recsys_sharding import ReplicaSync
from recsys_sharding._sync import syncer
from testkit.logs import logged

from . import table_kit as tk


def warnings_of(words, action):
    with logged("recsys_sharding") as ours, logged("recsys_kernels") as kernels:
        action()
    return [text for record in ours + kernels if words in (text := record.getMessage())]


@mock.patch.object(syncer, "_PASSES_BEFORE_WARNING", 3)
def no_sync(kind):
    def count_warnings(model, steps, after=list):
        def train():
            for _ in range(steps):
                tk.step(model, tk.own_bags())
                after()

        return len(warnings_of("with no sync", train))

    def tables():
        return tk.Tables(["rows", "whole"])

    model = tk.shard(kind, tables())
    assert count_warnings(model, 3) == 0
    model.sync()
    assert count_warnings(model, 5, model.maybe_sync) == 0
    with torch.no_grad():
        batch = tk.batch_of(model.module.names, tk.own_bags()).to(model.device)
        assert not warnings_of("with no sync", lambda: [model(batch) for _ in range(5)])
    assert count_warnings(model, 9) == 1

    assert count_warnings(tk.shard(kind, tables(), group=4), 5) == 0
    assert count_warnings(tk.shard(kind, tables().requires_grad_(False)), 5) == 0
    rarely = tk.shard(kind, tables(), sync_every=4)
    assert (count_warnings(rarely, 8), count_warnings(rarely, 1)) == (0, 1)

    stock = tk.shard(kind, tables(), "stock 2d")
    replicas = ReplicaSync(stock)
    assert (count_warnings(stock, 5, replicas.sync), count_warnings(stock, 5)) == (0, 1)


def test_replicas_that_are_never_synced(gloo):
    gloo.run(no_sync)
