"""Run on every rank, with and without CUDA graphs: compiled layers train as a plain loop's do."""

import gc
import inspect
import random
import time
import weakref
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper, DistributedModelParallel
from torchrec.modules.crossnet import LowRankCrossNet

from recsys_pipeline import TrainPipeline
from recsys_pipeline._compat import dynamo
from testkit.logs import logged
from testkit.training import (
    WIDTH,
    Model,
    PlainLoop,
    WithSequence,
    dense_optimizer,
    make_batch,
    make_batches,
    make_plan,
    make_sharders,
    rank,
    with_values,
)

from .overlap_scenarios import Hashing
from .sequence_scenarios import with_long_bags


def assert_close(outputs, expected, tolerance=2e-5):
    """Compare all but the outputs' "compiled" flags, and return those."""
    outputs = list(outputs)
    flags = [bool(output.pop("compiled", False)) for output in outputs]
    expected = [{key: each[key] for key in each if key != "compiled"} for each in expected]
    torch.testing.assert_close(outputs, expected, rtol=tolerance, atol=tolerance)
    return flags


def is_compiled(like):
    return like.new_full((), torch.compiler.is_compiling())


def telling(kind):
    """Return a kind of model whose output says whether its loss came from compiled code."""

    class Telling(kind):
        def forward(self, batch):
            loss, output = super().forward(batch)
            return loss, output | {"compiled": is_compiled(loss)}

    return Telling


def train_both(setup, kind, batches=None, **options):
    pipeline, _, plain = setup.pair(telling(kind), compile=True, **options)
    make = batches or (lambda: make_batches(6))
    assert assert_close(pipeline.train(make()), plain.train(make()))[-1]
    return pipeline.report()


def assert_replays(setup, report):
    assert (report.why_no_graph is None) == setup.options["cuda_graphs"], report


def check_one_graph_spans_lookups_in_a_loop_whatever_the_counts(setup):
    class Looping(WithSequence):
        def embed(self, batch):
            found = []
            for module in (self.bags, self.sequence):
                found.append(module(batch.ids))
            pooled, sequences = found
            rows = sequences.wait()["s"].to_padded_dense(9).sum(1)
            return torch.cat([pooled["a"].wait(), pooled["c"], rows], 1)

    batches = make_batches(10)
    for length, batch in enumerate(batches[5:], 2):
        with_long_bags(batch, length)
    pipeline, _, plain = setup.pair(telling(Looping), compile=True)
    with logged() as records:
        assert all(assert_close(pipeline.train(batches), plain.train(batches))[3:])
    assert sum("Compiling" in record.getMessage() for record in records) == 1
    assert assert_close(pipeline.evaluate(batches[:4]), plain.evaluate(batches[:4]))[-1]
    report = pipeline.report()
    assert (report.compiled_graphs, report.not_compiled) == (2, {})
    assert_replays(setup, report)


def check_autocast_dropout_and_batch_norm(setup):
    class Noisy(Model):
        def __init__(self):
            super().__init__()
            self.bottom = nn.Sequential(self.bottom, nn.BatchNorm1d(WIDTH), nn.Dropout(0.5))

    pipeline, model, plain = setup.pair(telling(Noisy), compile=True, autocast=torch.bfloat16)
    torch.manual_seed(1)
    outputs = list(pipeline.train(make_batches(6)))
    torch.manual_seed(1)
    assert assert_close(outputs, plain.train(make_batches(6), torch.bfloat16), 2e-2)[-1]
    assert model.module.bottom[1].num_batches_tracked == 6
    assert_replays(setup, pipeline.report())


def check_a_cross_network_on_reordered_features(setup):
    class Crossing(Model):
        def __init__(self):
            super().__init__()
            self.cross = LowRankCrossNet(4 * WIDTH, 2, 8)

        def embed(self, batch):
            pooled = self.bags(batch.ids).to_dict()
            return self.cross(torch.cat([pooled[key] for key in "cabc"], 1))[:, WIDTH:]

    pipeline, _, plain = setup.pair(telling(Crossing), compile=True, autocast=torch.bfloat16)
    expected = plain.train(make_batches(6), torch.bfloat16)
    assert assert_close(pipeline.train(make_batches(6)), expected, 2e-2)[-1]
    assert pipeline.report().not_compiled == {}
    assert_replays(setup, pipeline.report())


def check_embeddings_are_rounded_only_if_all_their_readers_are_under_autocast(setup):
    def marks_embeddings(is_exact):
        class Mixed(Model):
            def forward(self, batch):
                with torch.autocast(batch.dense.device.type, torch.bfloat16):
                    rows = self.embed(batch)
                    logits = self.top(torch.cat([rows, self.bottom(batch.dense)], 1))
                loss = logits.float().mean()
                return loss + rows.square().mean() if is_exact else loss, None

        pipeline, _, _ = setup.pair(Mixed, compile=True)
        with mock.patch.object(dynamo, "inductor", wraps=dynamo.inductor) as inductor:
            list(pipeline.train(make_batches(4)))
        return "recsys_pipeline.embeddings" in inductor.call_args.args[0].code

    assert (marks_embeddings(False), marks_embeddings(True)) == (True, False)


def check_what_the_loss_does_not_use_is_not_trained(setup):
    """Weight decay would move a row that got zeros instead of no gradient."""

    class Watching(WithSequence):
        def __init__(self):
            super().__init__()
            self.uses_sequence, self.freezes_bags = True, False

        def forward(self, batch):
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self.freezes_bags):
                pooled = self.bags(batch.ids)
            rows = self.sequence(batch.ids)["s"].to_padded_dense(3).sum(1)
            seen = rows if self.uses_sequence else rows.detach()
            logits = self.top(torch.cat([pooled.values(), self.bottom(batch.dense) + seen], 1))
            return logits.square().mean(), {"rows": rows, "logits": logits.detach()}

    decay = {"weight_decay": 1.0, "weight_decay_mode": WeightDecayMode.DECOUPLE}
    ours, theirs = setup.build(Watching, decay), setup.build(Watching, decay)
    pipeline = TrainPipeline(*ours, setup.device, compile=True, **setup.options)
    plain, batches = PlainLoop(*theirs, setup.device), make_batches(5)
    list(pipeline.train(batches[:1]))
    plain.train(batches[:1])
    for model, _ in (ours, theirs):
        model.module.uses_sequence, model.module.freezes_bags = False, True
    assert_close(pipeline.train(batches), plain.train(batches))
    assert_replays(setup, pipeline.report())


def check_a_split_forward_trains_no_head_that_the_loss_does_not_use(setup):
    class Watching(Model):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(3 * WIDTH, 1)

        def embed(self, batch):
            rows = super().embed(batch)
            return rows * 2, self.head(rows)

        def forward(self, batch):
            rows, watched = self.embed(batch)
            torch._dynamo.graph_break()
            logits = self.top(torch.cat([rows, self.bottom(batch.dense)], 1))
            return logits.square().mean(), {"watched": watched.detach().sigmoid()}

    def build(**options):
        torch.manual_seed(rank())
        module = telling(Watching)()
        plan = make_plan(module, dist.get_world_size(), setup.device)
        wrapper = DefaultDataParallelWrapper(**options)
        model = DistributedModelParallel(
            module, None, setup.device, plan, make_sharders(), data_parallel_wrapper=wrapper
        )
        return model, dense_optimizer(model)

    for options in ({}, {"static_graph": False, "find_unused_parameters": True}):
        ours, plain = build(**options), PlainLoop(*build(**options), setup.device)
        pipeline = TrainPipeline(*ours, setup.device, compile=True, **setup.options)
        assert assert_close(pipeline.train(make_batches(6)), plain.train(make_batches(6)))[-1]
        assert ours[0].module.head.weight.grad is None


def check_what_dynamo_cannot_trace_runs_eagerly_and_is_reported(setup):
    class Reading(Model):
        def embed(self, batch):
            return super().embed(batch) * int(batch.tag >= 0)

    report = train_both(setup, Reading)
    lines, first = inspect.getsourcelines(Reading)
    (where,) = report.not_compiled
    assert where == f"{__file__}:{first + len(lines) - 1}"
    assert f"{where} is not compiled: " in str(report)
    assert_replays(setup, report)


def check_a_random_generator_of_pythons_goes_on(setup):
    if setup.options["cuda_graphs"]:
        return

    class Drawing(Model):
        def __init__(self):
            super().__init__()
            self.random = random.Random(0)

        def embed(self, batch):
            return super().embed(batch) * self.random.random()

    pipeline, _, plain = setup.pair(Drawing, compile=True)
    assert_close(pipeline.train(make_batches(4)), plain.train(make_batches(4)))
    assert "random.Random" in str(pipeline.report())


def check_ids_that_one_rank_changes_or_replaces(setup):
    if setup.options["cuda_graphs"]:
        return

    class Changing(Model):
        def embed(self, batch):
            ids = batch.ids
            early = self.bottom(batch.dense).repeat(1, 3)  # Its all-reduce could overtake a lookup.
            if rank() == 0 and len(batch.labels) == 7:
                ids = with_values(ids, ids.values() // 2)
            if rank() == 0 and len(batch.labels) == 8:
                ids.values().data.floor_divide_(3)
            return self.bags(ids).values() + early

    def batches():
        return [make_batch(tag, size) for tag, size in enumerate((6, 6, 7, 8, 6))]

    train_both(setup, Changing, batches)


def check_a_transform_and_a_custom_forward(setup):
    (model, optimizer), plain = setup.build(Hashing), PlainLoop(*setup.build(Hashing), setup.device)

    def forward(batch):
        loss, output = model(batch)
        return loss * 1.0, output | {"compiled": is_compiled(loss)}

    options = {"custom_model_fwd": forward, "id_transforms": ["hash"], **setup.options}
    pipeline = TrainPipeline(model, optimizer, setup.device, compile=True, **options)
    assert assert_close(pipeline.train(make_batches(6)), plain.train(make_batches(6)))[-1]
    assert pipeline.report().not_compiled == {}
    assert_replays(setup, pipeline.report())


def check_modules_that_the_user_compiled_stay_compiled(setup):
    class Telling(nn.Module):
        def forward(self, x):
            return x.tanh(), is_compiled(x)

    class Partly(Model):
        def __init__(self):
            super().__init__()
            self.last = Telling()

        def forward(self, batch):
            loss, output = super().forward(batch)
            loss, flag = self.last(loss)
            return loss, output | {"compiled": flag}

    is_gpu = setup.device.type == "cuda"
    backend = "inductor" if is_gpu else "aot_eager"
    own = {"mode": "reduce-overhead"} if is_gpu else {"backend": backend}
    for compile_parts in (
        lambda model: (
            model.module.last.compile(**own),
            model.module.bags.compile(backend=backend),
        ),
        lambda model: next(model.children()).compile(backend=backend),
    ):
        torch.compiler.reset()
        pipeline, model, plain = setup.pair(Partly)
        compile_parts(model)
        batches = make_batches(14)
        outputs = (
            {key: value.clone() for key, value in output.items()}
            for output in pipeline.train(batches)
        )
        flags = assert_close(outputs, plain.train(batches))
        # The step that is checked for a capture runs eagerly.
        assert flags.count(False) == setup.options["cuda_graphs"], flags
        assert_replays(setup, pipeline.report())


def check_compiled_code_does_not_keep_the_model_alive(setup):
    pipeline, model, _ = setup.pair(compile=True)
    list(pipeline.train(make_batches(4)))
    assert pipeline.report().compiled_graphs == 1
    references = [weakref.ref(model.module.bags), weakref.ref(model.module.bottom.weight)]
    del pipeline, model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


class Deep(nn.Sequential):
    def __init__(self, width):
        super().__init__(*(nn.Linear(width, width) for _ in range(4)))

    def forward(self, x):
        loss = super().forward(x).square().mean()
        return loss, loss.detach()


def check_the_all_reduce_overlaps_backward(setup):
    if dist.get_world_size() == 1:
        return
    model = DistributedDataParallel(Deep(512).to(setup.device), bucket_cap_mb=1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    pipeline = TrainPipeline(model, optimizer, setup.device, compile=True, **setup.options)
    batches = iter(torch.randn(3, 4, 512))
    pipeline.progress(batches), pipeline.progress(batches)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        pipeline.progress(batches)  # With graphs, this is the capture.
    names = [event.name for event in sorted(profile.events(), key=lambda e: e.time_range.start)]
    names = names[len(names) - names[::-1].index("aten::addmm") :]
    assert "aten::mm" in names[names.index("c10d::allreduce_") :]
    assert pipeline.report().compiled_graphs == 1


def check_no_rank_times_out_while_another_compiles(setup):
    if dist.get_world_size() == 1 or setup.device.type == "cuda":
        return

    def slowly(*args, inductor=dynamo.inductor):
        time.sleep(3 * (rank() == 0))
        return inductor(*args)

    dist.barrier()  # The ranks may start further apart than the timeout.
    group = dist.new_group(timeout=timedelta(seconds=2))
    model = DistributedDataParallel(Deep(4), process_group=group)
    pipeline = TrainPipeline(model, None, setup.device, compile=True, **setup.options)
    with mock.patch.object(dynamo, "inductor", slowly):
        assert len(list(pipeline.train(torch.randn(4, 2, 4)))) == 4
    assert pipeline.report().compiled_graphs == 1
