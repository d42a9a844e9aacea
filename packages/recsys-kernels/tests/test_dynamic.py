"""Dynamic tables, against a dict of ids and the float64 reference."""

import copy
import hashlib
import itertools
import pickle
from collections import Counter

import numpy as np
import pytest
import torch

from recsys_kernels import DynamicIds, TableBatchedEmbeddingBags, _id_layout, defer_updates
from recsys_kernels._triton import tiles
from testkit.logs import logged

from .kit import (
    CUDA,
    Pair,
    as_array,
    assert_near,
    batch_of,
    device_of,
    make_module,
    on_each_device,
    on_every_backend,
    on_triton,
)

EXTREMES = [0, -2, 2**31, -(2**31), 2**32, 2**32 - 1, 2**63 - 1, -(2**63), 2**63 - 2**32]
OPTIONS = {
    "lru": DynamicIds(),
    "lfu": DynamicIds(eviction="lfu", seed=5),
    "admit": DynamicIds(admit_after=3, init_range=(1, 2)),
    "expire": DynamicIds(expire_after=2),
    "all": DynamicIds(eviction="lfu", admit_after=2, expire_after=3),
}
FACTORS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def split_mix(value):
    value = (value + 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in zip((30, 27), FACTORS, strict=True):
        value = (value ^ value >> shift) * factor % 2**64
    return value ^ value >> 31


def with_hash(value):
    """Return the id whose `split_mix` is `value`."""
    for shift, factor in ((31, FACTORS[1]), (27, FACTORS[0]), (30, 1)):
        value = (value ^ value >> shift ^ value >> 2 * shift) * pow(factor, -1, 2**64) % 2**64
    return (value - 0x9E3779B97F4A7C15 + 2**63) % 2**64 - 2**63


# These start in the last bucket of any index, with the same tag.
COLLIDING = [with_hash(number << 59 | 2**32 - 1 - turn) for number in range(10) for turn in (0, 1)]


def drawn(name, options, rows, raw, dim):
    digest = hashlib.sha256(f"{options.seed}:{name}".encode()).digest()
    seed = split_mix(raw % 2**64 ^ int.from_bytes(digest[:8], "little"))
    low, high = options.init_range or (-(rows**-0.5), rows**-0.5)
    bits = np.uint32(seed % 2**32) + np.arange(dim, dtype=np.uint32) * 0x61C88647
    bits = (bits ^ bits >> 16) * 0x7FEB352D ^ seed >> 32
    return low + (high - low) * ((bits ^ bits >> 15) * 0x46CA68B5 >> 8) / 2**24


def ids_of(module, table=0):
    state = module.dynamic_ids[str(table)].state_dict()
    (ids,) = (value for key, value in state.items() if key.endswith(".ids"))
    return ids.tolist()


def rows_of(module, table=0):
    return {raw: row for row, raw in enumerate(ids_of(module, table)) if raw != -1}


class Ledger:
    """Checks what one table holds after each step."""

    def __init__(self, capacity, options):
        self.capacity, self.options, self.step = capacity, options, 0
        self.rows, self.last, self.uses, self.waiting = {}, {}, {}, Counter()

    def alive(self):
        lifetime = self.options.expire_after or self.step + 1
        return {raw: row for raw, row in self.rows.items() if self.step - self.last[raw] < lifetime}

    def advance(self, given, rows):
        """Check the table's `rows` after a step on the ids `given`, and return the new ids."""
        alive, times = self.alive(), Counter(raw for raw in given if raw != -1)
        self.step += 1
        admitted = []
        for raw, count in times.items():
            if raw in alive:
                self.last[raw], self.uses[raw] = self.step, self.uses[raw] + count
            elif self.waiting[raw] + count >= self.options.admit_after:
                admitted.append(raw)
            else:
                self.waiting[raw] += count
        new = admitted[: self.capacity - len(alive.keys() & times)]
        evicted, kept = alive.keys() - rows, alive.keys() & rows
        assert rows.keys() - self.rows.keys() <= set(new) <= rows.keys()
        assert all(rows[raw] == alive[raw] for raw in kept)
        assert len(evicted) == max(len(alive) + len(new) - self.capacity, 0)
        assert not evicted & times.keys()

        def score(raw):
            return self.uses[raw] * (self.options.eviction == "lfu"), self.last[raw]

        assert all(score(a) <= score(b) for a in evicted for b in kept - times.keys())
        for raw in new:
            self.last[raw], self.uses[raw] = self.step, times[raw]
        self.rows = rows
        return new


class DynamicPair(Pair):
    """A module with dynamic tables. The reference gets the rows that their ledgers have checked."""

    def __init__(self, backend, specs, features, dynamic_ids, **options):
        super().__init__(backend, specs, features, dynamic_ids=dynamic_ids, **options)
        self.ledgers = {at: Ledger(specs[at][0], own) for at, own in dynamic_ids.items()}
        self.pool = [*EXTREMES, *COLLIDING, -1, -1, *self.rng.integers(2**62, size=20).tolist()]

    def bags(self, samples, most=4):
        return [
            [
                self.rng.choice(self.pool if table in self.ledgers else rows + 2, size)
                for size in sizes
            ]
            for table, rows, count in zip(
                self.reference.features, self.feature_rows, samples, strict=True
            )
            for sizes in [self.rng.integers(most + 1, size=count)]
        ]

    def run(self, bags, sizes=None, trains=True):
        """Run a step or an evaluation on each feature's bags, and compare every result."""
        features = self.reference.features
        indices, offsets, _ = batch_of([*itertools.chain(*bags)]).tensors(self.device)
        output = self.module.train(trains)(indices, offsets, None, None, sizes)
        for table, ledger in self.ledgers.items() if trains else ():
            own = [
                bag for at, each in zip(features, bags, strict=True) if at == table for bag in each
            ]
            for raw in ledger.advance(map(int, itertools.chain(*own)), rows_of(self.module, table)):
                self._start(table, ledger, raw)
        mapped = []
        for table, own in zip(features, bags, strict=True):
            rows = self.ledgers[table].alive() if table in self.ledgers else None
            mapped += (
                own if rows is None else [[rows.get(int(raw), -1) for raw in bag] for bag in own]
            )
        mapped = batch_of(mapped)
        expected, call = self.reference.forward(mapped.indices, mapped.offsets, None, sizes)
        assert_near(output, expected, output.dtype, "output")
        if trains:
            grad = torch.tensor(self.rng.normal(size=output.shape)).to(output)
            output.backward(grad)
            self.reference.backward(call, as_array(grad))
        self.assert_same_tables()

    def _start(self, table, ledger, raw):
        weights, row = self.reference.tables[table], ledger.rows[raw]
        weights[row] = drawn(f"table_{table}", ledger.options, len(weights), raw, weights.shape[1])
        for state in self.reference.states[table]:
            state[row] = 0


@pytest.mark.parametrize("options", OPTIONS)
@on_every_backend
def test_random_steps_equal_a_dict_of_float64_rows(backend, options):
    dynamic = {0: OPTIONS[options], 2: DynamicIds()}
    specs, settings = [(24, 4), (9, 8), (5, 20)], {"optimizer": "adam", "weight_decay": 0.1}
    pair = DynamicPair(backend, specs, [0, 1, 2, 0], dynamic, **settings)
    for step in range(6 if backend == "interpreter" else 60):
        sizes = None if step % 3 else pair.rng.integers(4, size=(4, 2)).tolist()
        samples = [step % 7 + 2] * 4 if sizes is None else map(sum, sizes)
        pair.run(pair.bags(samples), sizes, trains=step % 5 != 4)


@pytest.mark.parametrize(
    "optimizer", ["exact_sgd", "exact_adagrad", "exact_row_wise_adagrad", "partial_row_wise_lamb"]
)
@pytest.mark.parametrize("pooling", ["mean", "none"])
@on_each_device
def test_an_evicted_row_starts_afresh_under_each_optimizer(backend, pooling, optimizer):
    dynamic, settings = {1: DynamicIds()}, {"optimizer": optimizer, "pooling_mode": pooling}
    pair = DynamicPair(backend, [(7, 12), (10, 12)], None, dynamic, **settings)
    for samples in (3, 0, 9, 2, 3, 3):
        pair.run(pair.bags([samples] * 2))


@pytest.mark.parametrize("location", ["managed", "managed_caching"])
@on_triton
def test_tables_in_host_memory(backend, location):
    kind = device_of(backend).type
    specs = [(40, 8, location, kind), (6, 4, "device", kind)]
    dynamic = dict.fromkeys((0, 1), DynamicIds())
    pair = DynamicPair(backend, specs, None, dynamic, optimizer="adam", cache_sets=1)
    for _ in range(3):
        bags = pair.bags([16, 16])
        pair.module.prefetch(*batch_of([*itertools.chain(*bags)]).tensors(pair.device)[:2])
        pair.run(bags)


def single(backend, rows, options=OPTIONS["lru"], **settings):
    settings |= {"pooling_mode": "none", "dynamic_ids": {0: options}}
    return make_module(backend, [(rows, 4)], **settings)


def look_up(module, ids):
    ids = torch.as_tensor(ids, dtype=torch.int64).to(module.weights.device)
    return module(ids, ids.new_tensor([0, len(ids)]))


def train(module, ids):
    (output := look_up(module, ids)).sum().backward()
    return output.detach()


def assert_same_state(first, second):
    ours, theirs = (each.dynamic_ids.state_dict() for each in (first, second))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)
    torch.testing.assert_close(first.weights, second.weights, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("options", ["lru", "all"])
@on_triton
def test_a_large_table_gives_the_rows_and_bits_of_the_cpu(backend, options, monkeypatch):
    # Then blocks have several pieces, and under "lru" pieces have several tiles.
    monkeypatch.setattr(
        tiles, "WAVE", (1 if options == "lru" else 4) * (1 + 63 * (backend == "cuda"))
    )
    monkeypatch.setattr(tiles, "IDS_PER_SAMPLE", 4)
    rows, steps = (1100, 4) if backend == "interpreter" else (100_003, 40)
    modules = [single(each, rows, OPTIONS[options], learning_rate=0.0) for each in (backend, "cpu")]
    generator = torch.Generator().manual_seed(0)
    for step in range(steps):
        size = rows * (2, 5, 1, 1)[step % 4] // 3 + step
        ids = (torch.rand(size, generator=generator) ** 2 * 2 * rows).long() * 2**33 + step // 2
        assert torch.equal(*(train(module, ids).cpu() for module in modules))
    assert_same_state(*modules)
    assert torch.equal(*(module.id_maps.map_counts.cpu() for module in modules))
    assert modules[1].id_maps.map_counts[0, _id_layout.INSERTED] > rows // 2


@on_each_device
def test_a_table_holds_as_many_ids_as_it_has_rows_and_then_evicts_among_the_oldest(backend):
    module = single(backend, 20_000)
    for step in range(100):
        train(module, torch.arange(200) + 200 * step)
    assert sorted(ids_of(module)) == list(range(20_000))
    for step in range(50):
        train(module, [*range(100), *range(-2 - 100 * step, -102 - 100 * step, -1)])
    lost = set(range(20_000)) - set(ids_of(module))
    assert len(lost) == 5000
    assert 100 <= min(lost) <= max(lost) < 10_000
    assert sum(tensor.nbytes for tensor in module.id_maps.buffers()) <= 24 * 20_000


@on_each_device
def test_the_sketch_admits_few_ids_early_however_many_pass_by(backend):
    module = single(backend, 30_000, DynamicIds(admit_after=2))
    for step in range(40):
        train(module, [7, *range(5000 * step + 10, 5000 * step + 5010)])
    assert 7 in ids_of(module)
    assert len(rows_of(module)) < 0.06 * 200_000


@pytest.mark.parametrize("holds", ["forward", "retained", "deferred"])
@on_every_backend
def test_rows_that_an_update_still_needs_are_not_evicted(backend, holds):
    module = single(backend, 4, DynamicIds(expire_after=1), learning_rate=1.0)
    updates = defer_updates(module) if holds == "deferred" else None
    first = look_up(module, [10, 11, 12])
    if holds != "forward":
        first.sum().backward(retain_graph=holds == "retained")
    train(module, [])
    assert train(module, [13, 14]).any(1).tolist() == [True, False]
    updates.step() if updates else first.sum().backward()
    moved = module.split_embedding_weights()[0][:3] - first.detach()
    torch.testing.assert_close(moved, torch.full_like(moved, -2 if holds == "retained" else -1))
    updates and updates.zero_grad()
    assert train(module, [20, 21, 22, 23]).all()


def test_a_forward_that_is_dropped_or_overlapped_pins_no_rows_for_good():
    module = single("cpu", 4)
    look_up(module, [1, 2, 3, 4])
    pending = look_up(module, [5, 6])
    for step in range(10, 30, 2):
        pending, earlier = look_up(module, [step, step + 1]), pending
        earlier.sum().backward()
        assert pending.all()


@on_every_backend
def test_evaluation_changes_nothing(backend):
    module = single(backend, 4, OPTIONS["all"])
    train(module, [5, 5, 6])
    before = copy.deepcopy(module.state_dict())
    with torch.no_grad():
        assert look_up(module, [5, 6, 6, 7, -1]).any(1).tolist() == [True, *[False] * 4]
    stale = look_up(module.eval(), [5, 8, 8])
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    train(module.train(), [9])
    with pytest.raises(RuntimeError, match="evaluation mode and has trained since"):
        stale.sum().backward()


def through_a_state_dict(module, fresh):
    fresh.load_state_dict(copy.deepcopy(module.state_dict()))
    return fresh


def in_place(module, fresh):
    train(fresh, [1, 1, 2, 2])
    for key, tensor in fresh.state_dict().items():
        tensor.copy_(module.state_dict()[key])
    return fresh


def from_meta(module, _):
    options = {"pooling_mode": "none", "dynamic_ids": {0: OPTIONS["all"]}, "device": "meta"}
    fresh = TableBatchedEmbeddingBags([(30, 4)], **options).to_empty(device=module.weights.device)
    return through_a_state_dict(module, fresh)


def pickled(module, _):
    return pickle.loads(pickle.dumps(module))


@pytest.mark.parametrize("restore", [through_a_state_dict, in_place, from_meta, pickled])
@on_each_device
def test_a_restored_module_goes_on_bit_for_bit(backend, restore):
    module, fresh = (single(backend, 30, OPTIONS["all"]) for _ in range(2))
    batches = np.random.default_rng(0).choice([*COLLIDING, *range(60)], (12, 40))
    for ids in batches[:6]:
        train(module, ids)
    restored = restore(module, fresh)
    for ids in batches[6:]:
        assert torch.equal(train(restored, ids), train(module, ids))
    assert_same_state(restored, module)


def test_a_state_dict_must_agree_on_which_tables_are_dynamic():
    dynamic, static = single("cpu", 8), make_module("cpu", [(8, 4)], pooling_mode="none")
    with pytest.raises(RuntimeError, match=r"Missing key.*dynamic_ids\.0\."):
        dynamic.load_state_dict(static.state_dict())
    with pytest.raises(RuntimeError, match=r"Unexpected key.*dynamic_ids\.0\."):
        static.load_state_dict(dynamic.state_dict())
    with pytest.raises(RuntimeError, match="have format 2"):
        dynamic.load_state_dict(dynamic.state_dict() | {"dynamic_ids.0.format": torch.tensor(2)})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@on_every_backend
def test_new_rows_fill_the_modules_range_whenever_they_come(backend, dtype):
    early, late = (single(backend, 64, weights_precision=dtype) for _ in range(2))
    for module in (early, late):
        module.init_embedding_weights_uniform(2, 3)
    train(late, range(100, 130))
    rows = train(early, range(60))
    assert torch.equal(train(late, range(59, -1, -1)).flip(0), rows)
    assert 2 <= rows.min() < 2.05 and 2.95 < rows.max() <= 3  # noqa: PT018


@on_each_device
def test_only_a_table_that_keeps_running_out_of_rows_warns(backend):
    roomy, crowded = single(backend, 8, DynamicIds(admit_after=99)), single(backend, 4)
    with logged("recsys_kernels") as records:
        for step, module in itertools.product(range(70), (roomy, crowded)):
            train(module, range(6 * step, 6 * step + 6)).cpu()
    # A process's first step on a GPU also says that it compiles.
    records = [record for record in records if record.name != "recsys_kernels.compile"]
    assert ["keeps turning ids away" in record.getMessage() for record in records] == [True]


def test_a_compiled_model_maps_its_ids():
    eager, inner = single("cpu", 6), single("cpu", 6)
    compiled = torch.compile(inner, backend="aot_eager", fullgraph=True)
    for step in range(4):
        ids = torch.arange(4) + 3 * step << 40
        compiled(ids, torch.tensor([0, 4])).sum().backward()
        train(eager, ids)
    assert_same_state(inner, eager)


@pytest.mark.parametrize("backend", [CUDA])
def test_steps_never_wait_and_replay_from_a_graph(backend):
    eager, graphed = (single(backend, 3000, OPTIONS["all"]) for _ in range(2))
    batches = torch.randint(5000, (30, 2000), generator=torch.manual_seed(0)).cuda()
    ids, offsets, graph = batches[0].clone(), torch.tensor([0, 2000]).cuda(), torch.cuda.CUDAGraph()
    for module in (eager, graphed):
        module(ids, offsets).sum().backward()
    with torch.cuda.graph(graph):
        graphed(ids, offsets).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in batches[1:]:
            eager(ids.copy_(batch), offsets).sum().backward()
            graph.replay()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_state(graphed, eager)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"eviction": "fifo"}, "eviction must be"),
        ({"admit_after": 0}, "admit_after must be from 1"),
        ({"admit_after": 2.0}, "admit_after must be an integer"),
        ({"expire_after": True}, "expire_after must be an integer"),
        ({"init_range": 1}, "two numbers"),
        ({"init_range": (1, 0)}, "lowest first"),
        ({"init_range": (0, float("inf"))}, "finite"),
    ],
)
def test_bad_options_are_refused(options, error):
    with pytest.raises((ValueError, TypeError), match=error):
        DynamicIds(**options)


@pytest.mark.parametrize(
    ("rows", "dynamic_ids", "error"),
    [
        (8, {1: DynamicIds()}, "names the table 1"),
        (8, {0: DynamicIds}, r"must be a DynamicIds\(\)"),
        (8, [0], "must map tables"),
        (2**30 + 1, {0: DynamicIds()}, "shard it by rows"),
    ],
)
def test_bad_tables_are_refused(rows, dynamic_ids, error):
    with pytest.raises((ValueError, TypeError), match=error):
        TableBatchedEmbeddingBags([(rows, 4)], device="meta", dynamic_ids=dynamic_ids)
