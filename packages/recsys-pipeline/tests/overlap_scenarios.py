"""Run on every rank: whatever the model does, results equal a plain loop's."""

import dataclasses
import functools
import gc
import itertools
import weakref
from unittest import mock

import torch
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed import sharding_plan

from recsys_pipeline import DataLoadingThread, TrainPipeline
from testkit.training import (
    ROWS,
    Model,
    WithSequence,
    assert_same,
    make_batch,
    make_batches,
    rank,
    with_values,
)


def train_both(setup, kind=Model, batches=None, places=None, **options):
    pipeline, _, plain = setup.pair(kind, places, **options)
    make = batches or functools.partial(make_batches, 7)
    assert_same(pipeline.train(make()), plain.train(make()))
    return pipeline.report()


def check_training_and_evaluation_equal_a_plain_loop(setup):
    pipeline, _, plain = setup.pair(WithSequence)
    for first in (0, 20):
        batches, held_out = make_batches(6, first), make_batches(3, first + 10)
        assert_same(pipeline.train(batches), plain.train(batches))
        assert_same(pipeline.evaluate(held_out), plain.evaluate(held_out))
    assert pipeline.report().overlapped == {"bags": "batch.ids", "sequence": "batch.ids"}
    assert pipeline.leftover is None


def check_batches_of_varying_size(setup):
    sizes = [6, 2, 9, 9, 1, 17, 3, 9, 9, 9, 4]
    train_both(setup, batches=lambda: [make_batch(*each) for each in enumerate(sizes)])


def check_column_wise_and_data_parallel_tables(setup):
    ranks = [0, torch.distributed.get_world_size() - 1]
    places = {
        "a": sharding_plan.column_wise(ranks=ranks, compute_kernel="fused"),
        "b": sharding_plan.data_parallel(),
    }
    assert train_both(setup, places=places).overlapped


def check_ids_are_sent_before_the_previous_batch_computes(setup):
    pipeline, model, _ = setup.pair()
    bags, events = model.module.bags, []
    for name in ("input_dist", "compute_and_output_dist"):

        def noting(*args, name=name, method=getattr(bags, name)):  # noqa: B008
            events.append(name[0])
            return method(*args)

        setattr(bags, name, noting)
    list(pipeline.train(make_batches(5)))
    assert "".join(events) == "ic" + "iic" + "ic" + "ic" + "c"


def check_python_that_fx_cannot_trace(setup):
    class Untraceable(Model):
        def embed(self, batch):
            pooled = self.bags(batch.ids)
            parts = [pooled[key] for key in sorted(batch.ids.keys()) if key != "s"]
            scale = 2 if batch.dense.sum() > 0 else len(batch.labels) / 10
            return torch.cat(parts, 1) * scale

    pipeline, _, plain = setup.pair(Untraceable)
    batches = make_batches(7)
    # Torch 2.11 asks whenever a KeyedJaggedTensor is made, and warns only once: count the calls.
    with mock.patch("torch.fx._symbolic_trace.is_fx_tracing_warning") as warn:
        expected = plain.train(batches)
        torchrecs_own = warn.call_count
        assert_same(pipeline.train(batches), expected)
    # A capture makes more of them.
    assert setup.options["cuda_graphs"] or warn.call_count <= 2 * torchrecs_own
    assert pipeline.report().overlapped == {"bags": "batch.ids"}


def check_one_module_called_twice(setup):
    class Twice(Model):
        def embed(self, batch):
            return self.bags(batch.ids).values() - 0.5 * self.bags(batch.tag_ids).values()

    @dataclasses.dataclass
    class Pair(type(make_batch(0))):
        tag_ids: KeyedJaggedTensor

        def to(self, device, non_blocking=False):
            return Pair(*(part.to(device) for part in vars(self).values()))

    def batches():
        return [Pair(*vars(make_batch(n)).values(), make_batch(n + 50).ids) for n in range(7)]

    overlapped = train_both(setup, Twice, batches).overlapped
    assert overlapped == {"bags": "batch.ids", "bags (call 2)": "batch.tag_ids"}


class Hash(nn.Module):
    def forward(self, ids):
        return with_values(ids, ids.values() * 7 % ROWS)


class Hashing(Model):
    def __init__(self):
        super().__init__()
        self.hash = Hash()

    def embed(self, batch):
        return self.bags(self.hash(batch.ids)).values()


def check_an_undeclared_transform_runs_eagerly(setup):
    report = train_both(setup, Hashing)
    assert not report.overlapped
    assert "id_transforms" in report.not_overlapped["bags"]
    assert "bags: not overlapped" in str(report)


def check_a_declared_transform_is_overlapped(setup):
    report = train_both(setup, Hashing, id_transforms=["hash"])
    assert report.overlapped == {"hash": "batch.ids", "bags": "hash()"}


def check_a_transform_that_differs_in_evaluation(setup):
    class ByMode(nn.Module):
        def forward(self, ids):
            return with_values(ids, ids.values() // (2 if self.training else 3))

    class Moody(Hashing):
        def __init__(self):
            super().__init__()
            self.hash = ByMode()

    pipeline, model, plain = setup.pair(Moody, id_transforms=["hash"])
    batches, outputs, expected = make_batches(15), [], []
    iterator = iter(batches)
    for first, training in ((0, True), (5, False), (10, True)):
        model.train(training)
        outputs += [pipeline.progress(iterator) for _ in range(5)]
        expected += (plain.train if training else plain.evaluate)(batches[first : first + 5])
    assert_same(outputs, expected)


def check_ids_that_one_rank_sometimes_changes(setup):
    class Sometimes(Model):
        def embed(self, batch):
            ids, tag = batch.ids, int(batch.tag)
            if rank() == 0 and tag == 2:
                ids = with_values(ids, ids.values() // 2)
            if rank() == 0 and tag == 4:
                ids.values().floor_divide_(3)
            return self.bags(ids).values()

    assert train_both(setup, Sometimes).overlapped


def check_ids_changed_behind_their_version(setup):
    def changing(change, steps):
        class Changing(Model):
            def embed(self, batch):
                if int(batch.tag) in steps and rank() == 0:
                    change(batch.ids)
                return super().embed(batch)

        return Changing

    def replace(ids):
        ids.values().data = ids.values() // 3

    changes = [
        lambda ids: ids.values().data.remainder_(7),
        lambda ids: torch.from_dlpack(ids.values()[2:]).zero_(),
        lambda ids: ids.lengths().data.copy_(ids.lengths().flip(0)),
        replace,
    ]
    if setup.device.type == "cpu":
        changes.append(lambda ids: ids.values().numpy().fill(3))
    for change in changes:
        report = train_both(setup, changing(change, range(4)), lambda: make_batches(4))
        assert not report.overlapped
        assert train_both(setup, changing(change, [2]), lambda: make_batches(4)).overlapped


def check_a_module_that_some_steps_skip(setup):
    class Skipping(WithSequence):
        def embed(self, batch):
            return (Model if int(batch.tag) in (0, 3, 4) else WithSequence).embed(self, batch)

    assert set(train_both(setup, Skipping).overlapped) == {"bags", "sequence"}


def check_autocast_and_clipping(setup):
    pipeline, _, plain = setup.pair(autocast=torch.bfloat16, max_grad_norm=0.05)
    batches, norms = make_batches(7), []
    dense = plain.optimizer.param_groups[0]["params"]
    expected = plain.train(
        batches, torch.bfloat16, lambda: norms.append(nn.utils.clip_grad_norm_(dense, 0.05))
    )
    assert_same(pipeline.train(batches), expected)
    assert min(norms) > 0.05


def check_the_callers_autocast(setup):
    pipeline, _, plain = setup.pair()
    batches = make_batches(7)
    with torch.autocast(setup.device.type, torch.bfloat16):
        outputs = list(pipeline.train(batches))
    assert_same(outputs, plain.train(batches, torch.bfloat16))


def check_batches_from_a_loading_thread(setup):
    pipeline, _, plain = setup.pair()
    batches = make_batches(7)
    with DataLoadingThread(setup.device, iter(batches)) as loader:
        assert_same(pipeline.train(loader), plain.train(batches))
    assert pipeline.report().overlapped


def check_the_model_alone_keeps_its_embeddings_alive(setup):
    references, alive = [], []

    class Watching(Model):
        def embed(self, batch):
            awaitable = self.bags(batch.ids)
            pooled = awaitable.wait()
            references[:] = map(weakref.ref, (awaitable, pooled, pooled.values()))
            result = pooled.values() + 1
            del awaitable, pooled
            alive.append([reference() is not None for reference in references])
            return result

    model, optimizer = setup.build(Watching)
    pipeline = TrainPipeline(model, optimizer, setup.device)
    gc.disable()  # A cycle would keep the memory until a later collection.
    try:
        list(itertools.chain(pipeline.train(make_batches(4)), pipeline.evaluate(make_batches(3))))
    finally:
        gc.enable()
    assert alive == [[False] * 3] * 7
    assert pipeline.report().overlapped
