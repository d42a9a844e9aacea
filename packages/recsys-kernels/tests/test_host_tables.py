"""Tables in host memory give the results of tables on the device, whatever is in the cache."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

from recsys_kernels import TableBatchedEmbeddingBags, defer_updates
from recsys_kernels._optimizers import OPTIMIZERS
from recsys_kernels._triton import tiles
from recsys_kernels._triton.host.key_sets import segments

from .kit import Pair, batch_of, device_of, make_module, on_triton, random_batch, triton_on_cpu

DEVICE, STAGED, CACHED = "device", "managed", "managed_caching"
MIXED = [(70, 8, CACHED), (30, 12, DEVICE), (50, 4, STAGED), (40, 12, CACHED)]
ONE_WIDTH = [(90, 8, CACHED), (20, 8, STAGED), (30, 8, DEVICE)]


def placed(backend, specs):
    return [(*spec, device_of(backend).type) for spec in specs]


def contents(module):
    states = [state for table in module.split_optimizer_states() for state in table]
    return [tensor.clone() for tensor in (*module.split_embedding_weights(), *states)]


def assert_equal(actual, expected):
    """A GPU's compiler may fuse other multiplications and additions for host tables."""
    slack = 1e-5 if torch.cuda.is_available() else 0
    torch.testing.assert_close(actual, expected, rtol=slack, atol=slack)


class Twins:
    """The same tables in host memory and on the device."""

    def __init__(self, backend, specs, features=None, seed=0, **options):
        options = {"learning_rate": 0.1, "cache_sets": 1, **options}
        self.module = make_module(backend, placed(backend, specs), features, **options)
        self.plain = make_module(backend, [spec[:2] for spec in specs], features, **options)
        self.device, self.rng = device_of(backend), np.random.default_rng(seed)
        self.rows = [specs[table][0] for table in features or range(len(specs))]

    def batch(self, samples=5, lengths=(0, 4), weighted=False):
        return random_batch(self.rng, self.rows, samples, lengths, weighted)

    def forward(self, batch):
        """Compare both forwards, and return a function that runs both backwards."""
        calls = []
        for module in (self.module, self.plain):
            indices, offsets, weights = batch.tensors(self.device)
            weights = weights if weights is None else weights.requires_grad_()
            calls.append((module(indices, offsets, weights, None, batch.sizes), weights))
        assert_equal(calls[0][0], calls[1][0])

        def backward():
            grad, seed = self.rng.normal(size=calls[0][0].shape), self.rng.integers(1000)
            for output, _ in calls:
                torch.manual_seed(seed)
                output.backward(torch.tensor(grad).to(output))
            assert_equal(*(weights if weights is None else weights.grad for _, weights in calls))

        return backward

    def step(self, batch=None):
        self.forward(batch or self.batch())()

    def prefetch(self, batch):
        self.module.prefetch(*batch.tensors(self.device)[:2], None, batch.sizes)

    def traffic(self):
        """Each table's ids, misses and rows written back, since the last call."""
        counts = self.module._engine.host.traffic
        if counts.is_cuda:
            torch.cuda.synchronize()
        result = counts.tolist()
        counts.zero_()
        return result

    def assert_same_tables(self):
        assert_equal(contents(self.module), contents(self.plain))


@on_triton
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_with_a_cache_that_evicts(backend, optimizer):
    decay = 0.01 * OPTIMIZERS[optimizer].decays
    twins = Twins(backend, ONE_WIDTH[:2], optimizer=optimizer, weight_decay=decay)
    for _ in range(4):
        twins.step(twins.batch(6))
    assert twins.traffic()[0][2] > 0
    twins.assert_same_tables()


@on_triton
@pytest.mark.parametrize(
    ("specs", "options", "batch"),
    [
        (MIXED, {"pooling_mode": "mean", "features": [0, 1, 2, 3, 0]}, {"weighted": True}),
        (MIXED, {"optimizer": "adam"}, {"samples": [[2, 1], [0, 3], [1, 1], [4, 2]]}),
        (ONE_WIDTH, {"pooling_mode": "none"}, {}),
        (ONE_WIDTH, {"weights_precision": "bf16", "output_dtype": "bf16"}, {}),
        ([(40, 300, CACHED), (0, 5, CACHED), (9, 3, STAGED)], {"weights_precision": "fp16"}, {}),
        ([(300, 8, CACHED), (9, 8, DEVICE)], {}, {"samples": 2, "lengths": (20, 30)}),
    ],
    ids=["weighted mean", "variable", "sequence", "rounding", "odd shapes", "a counted neighbour"],
)
def test_every_kind_of_lookup(backend, specs, options, batch):
    twins = Twins(backend, specs, **options)
    for _ in range(2):
        twins.step(twins.batch(**batch))
    twins.assert_same_tables()


@on_triton
def test_out_of_range_ids_and_bad_offsets_against_the_reference(backend):
    pair = Pair(backend, placed(backend, MIXED), optimizer="exact_row_wise_adagrad", cache_sets=1)
    batch = batch_of([[3, -1], [70], [1], [-5], [], [2**40], [39, 39], [-1]])
    pair.module.prefetch(*(torch.tensor(v, device=pair.device) for v in ([1], [0, 1] * 4 + [0])))
    pair.step(batch)
    batch.offsets[1:4] = [5, 1, 99]
    pair.step(batch)
    pair.step(batch_of([[]] * 4))


@on_triton
@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_calls(backend, seed, monkeypatch):
    """From a cache that no batch fits to one for every row. Odd seeds overflow the staging too."""
    monkeypatch.setattr(tiles, "STAGING_BYTES", 1024 if seed % 2 else 1 << 20)
    options = {"optimizer": "partial_row_wise_adam", "cache_sets": [1, 2, 3, 9][seed]}
    twins = Twins(backend, ONE_WIDTH[:2], seed=seed, **options)
    rng, waiting, upcoming = twins.rng, [], twins.batch()

    def forward():
        nonlocal upcoming
        waiting.append(twins.forward(upcoming))
        upcoming = twins.batch(int(rng.integers(1, 12)))

    def backward():
        if waiting:
            waiting.pop(rng.integers(len(waiting)))()

    def step_beside_a_prefetch():
        forward()
        twins.prefetch(upcoming if rng.random() < 0.7 else twins.batch(20))
        waiting.pop()()

    def evaluate():
        with torch.no_grad():
            twins.forward(twins.batch())

    def write():
        table, row = rng.integers(2), rng.integers(3)
        for module in (twins.module, twins.plain):
            module.split_embedding_weights()[table][row] += 1

    def exchange_rows():
        rows = torch.tensor(np.sort(rng.choice(110, 20, replace=False)), device=twins.device)
        array, values = int(rng.integers(2)), torch.empty(20, 8, device=twins.device)
        on_device = [twins.plain.weights, twins.plain.momentum1][array].view(-1, 8)
        twins.module.host_rows().read(array, rows, values)
        assert_equal(values, on_device[rows])
        twins.module.host_rows().write(array, rows, values / 2)
        on_device[rows] = values / 2

    calls = [forward, backward, evaluate, write, exchange_rows, twins.module.reset_cache_states]
    for call in rng.choice(calls + [step_beside_a_prefetch] * 4, 200 if backend == "cuda" else 14):
        call()
    twins.assert_same_tables()


@on_triton
def test_it_compiles_into_one_graph(backend):
    twins = Twins(backend, ONE_WIDTH[:2])
    twins.module.compile(fullgraph=True, backend="aot_eager")
    backward = twins.forward(batch := twins.batch())
    twins.prefetch(twins.batch())
    backward()
    twins.step(batch)
    twins.assert_same_tables()


@on_triton
def test_a_deferred_step_finds_rows_that_were_evicted(backend):
    twins = Twins(backend, ONE_WIDTH, optimizer="exact_adagrad", cache_sets=2)
    both = [defer_updates(module) for module in (twins.module, twins.plain)]
    for _ in range(2):
        for _ in range(2):
            twins.step(twins.batch(8))
        twins.prefetch(twins.batch())
        assert_equal(*(updates.grad_norm() for updates in both))
        for updates in both:
            updates.step()
            updates.zero_grad()
    twins.assert_same_tables()


@on_triton
def test_only_misses_and_changed_rows_move_and_the_most_used_rows_stay(backend):
    twins = Twins(backend, [(100_000, 4, CACHED)])  # 32 slots.
    assert segments(100_000) > 1
    hot, cold = [*range(0, 100_000, 12_500)], iter(range(1, 100_000, 331))

    def batch(fresh):
        return batch_of([hot + hot + [next(cold) for _ in range(fresh)]])

    twins.step(batch(8))
    twins.step(batch(16))
    assert twins.traffic() == [[56, 32, 0]]
    with torch.no_grad():
        twins.forward(batch_of([[next(cold) for _ in range(24)]]))
        assert twins.traffic() == [[24, 24, 24]]
        twins.forward(batch(24))
        assert twins.traffic() == [[40, 24, 0]]
    twins.module.flush()
    twins.module.flush()
    assert twins.traffic() == [[0, 0, 8]]
    twins.assert_same_tables()


@on_triton
@pytest.mark.parametrize("counters", [[0, 0, 0], [0, 2**16 - 2, 2**31 - 9], [0, 7, -9]], ids=str)
def test_neighbours_are_evicted_together_also_where_the_counters_wrap(backend, counters):
    twins = Twins(backend, [(64_000, 4, CACHED)])
    (slots,) = twins.module._engine.host._slots.values()
    slots._directory.counters.copy_(torch.tensor(counters))
    rows = list(range(0, 64_000, 2000))
    twins.step(batch_of([rows]))
    twins.step(batch_of([rows[1:3]]))
    for fresh in ([1, 2, 3, 4], [5, 6, 7]):
        twins.step(batch_of([[63_000 + row for row in fresh]]))
    kept = set(slots._directory.keys.tolist())
    assert [at for at, row in enumerate(rows) if row not in kept] == [0, 3, 4, 5, 6, 7, 8]
    twins.assert_same_tables()


@on_triton
def test_a_prefetch_leaves_its_forward_nothing_to_fetch_and_spares_the_batch_before(backend):
    twins = Twins(backend, [(500, 4, CACHED)])
    first, second, third = (batch_of([range(at, at + 20)]) for at in (0, 12, 100))
    twins.step(first)
    twins.traffic()
    twins.prefetch(second)
    assert twins.traffic() == [[0, 12, 0]]
    backward = twins.forward(second)
    assert twins.traffic() == [[20, 0, 0]]
    twins.prefetch(third)
    assert twins.traffic() == [[0, 12, 12]]
    backward()
    twins.step(third)
    assert twins.traffic() == [[20, 8, 8]]
    twins.assert_same_tables()


@on_triton
def test_an_uncached_table_is_always_current_in_host_memory(backend):
    twins = Twins(backend, [(20, 8, STAGED)], optimizer="adam")
    (view,), (plain,) = (m.split_embedding_weights() for m in (twins.module, twins.plain))
    for _ in range(2):
        twins.step(batch_of([[1, 2], [2]]))
        assert_equal(view, plain)
        view.data[2] = plain.data[2] = 5


def views_of(module):
    """The first table's weights and state, and the weights as the state dict has them."""
    entries = module.state_dict()
    flat = max((entries[f"weights_{memory}"] for memory in ("dev", "host", "uvm")), key=len)
    return module.split_embedding_weights()[0], module.split_optimizer_states()[0][0], flat


def write_in_inference_mode(table, state, flat):
    with torch.inference_mode():
        table.data[1].add_(1)


WRITES = [
    lambda table, state, flat: state.zero_(),  # In host memory it is still zero.
    lambda table, state, flat: table.__setitem__(slice(1, 3), 4),
    lambda table, state, flat: table.mul_(0.5),
    lambda table, state, flat: table.data[1].add_(1),
    lambda table, state, flat: torch.neg(flat, out=flat),
    lambda table, state, flat: torch._foreach_add_([table[1:], state[:, 2:]], 1),
    lambda table, state, flat: torch.from_dlpack(table).fill_(2),
    write_in_inference_mode,
]


@on_triton
@pytest.mark.parametrize(("location", "writes"), [(CACHED, WRITES), (STAGED, WRITES[2:4])])
def test_no_write_through_a_kept_view_is_lost(backend, location, writes):
    twins, batch = Twins(backend, [(20, 8, location)], optimizer="exact_adagrad"), batch_of([[1]])
    both = [views_of(module) for module in (twins.module, twins.plain)]
    kept_data = [table.data for table, _, _ in both]
    twins.step(batch)
    for number, write in enumerate(writes):
        backward = twins.forward(batch) if number % 2 else None
        for views in both:
            write(*views)
        (backward or twins.forward(batch))()
    for data in kept_data:
        data[1] *= 3
    twins.step(batch)
    assert_equal(*both)


@on_triton
def test_any_write_after_a_flush_is_seen_and_the_cache_stays_warm(backend):
    twins, batch = Twins(backend, [(20, 8, CACHED)]), batch_of([[1, 2]])
    (view,), (plain,) = (m.split_embedding_weights() for m in (twins.module, twins.plain))
    unwatched = torch.from_dlpack(view)
    twins.step(batch)
    twins.module.flush()
    twins.prefetch(batch := batch_of([[1, 2, 3]]))
    unwatched[1:4] = plain[1:4] = 7
    twins.traffic()
    twins.step(batch)
    assert twins.traffic() == [[3, 1, 0]]
    twins.assert_same_tables()


@on_triton
def test_a_kept_view_is_current_and_only_its_values_cost_a_flush(backend):
    twins, batch = Twins(backend, [(20, 8, CACHED)]), batch_of([[1]])
    (view,), (plain,) = (m.split_embedding_weights() for m in (twins.module, twins.plain))

    def reload(tensor):
        torch.save(tensor, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)

    for read in (torch.clone, copy.deepcopy, reload):
        twins.step(batch)
        assert (view.shape, len(view[2:].detach()), view.requires_grad) == ((20, 8), 18, False)
        assert twins.traffic()[0][2] == 0
        values = read(view)
        assert type(values) is torch.Tensor
        assert_equal(values, plain)
        assert twins.traffic()[0][2] == 1
        assert twins.module._engine.host._is_stale == (read is reload)


@on_triton
def test_a_write_that_bypasses_the_views_is_refused_until_a_reset_keeps_it(backend):
    twins, batch = Twins(backend, [(20, 8, CACHED)], optimizer="exact_adagrad"), batch_of([[1]])
    (view,), (plain,) = (m.split_embedding_weights() for m in (twins.module, twins.plain))
    twins.step(batch)
    view.as_subclass(torch.Tensor)[1] = plain[1] = 3
    with pytest.raises(RuntimeError, match="Take views after accelerate"):
        twins.step(batch)
    twins.module.reset_cache_states()
    twins.assert_same_tables()


@on_triton
def test_state_dicts_and_copies_contain_the_cached_rows(backend):
    twins = Twins(backend, ONE_WIDTH, optimizer="adam", cache_sets=9)

    def reload(module, specs):
        file = io.BytesIO()
        torch.save(module.state_dict(), file)
        other = make_module(backend, specs, optimizer="adam", learning_rate=0.1, cache_sets=9)
        other(*twins.batch().tensors(twins.device)).sum().backward()
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
        return other

    turned = [(*spec[:2], other[2]) for spec, other in zip(ONE_WIDTH, ONE_WIDTH[::-1], strict=True)]
    for change in (
        copy.deepcopy,
        lambda module: pickle.loads(pickle.dumps(module)),
        lambda module: reload(module, placed(backend, turned)),
        lambda module: reload(module, [spec[:2] for spec in ONE_WIDTH]),
    ):
        twins.step()
        twins.module = change(twins.module)
        twins.assert_same_tables()


@on_triton
def test_it_can_be_made_on_meta_and_cannot_move(backend):
    twins = Twins(backend, ONE_WIDTH)
    with triton_on_cpu():
        empty = TableBatchedEmbeddingBags(
            placed(backend, ONE_WIDTH), device="meta", learning_rate=0.1
        )
    empty.to_empty(device=twins.device).load_state_dict(twins.module.state_dict())
    twins.module = empty.to(twins.device).half()
    twins.step()
    twins.assert_same_tables()
    with pytest.raises(ValueError, match="cannot move from"):
        empty.to("meta")


@on_triton
@pytest.mark.parametrize(
    ("rows", "options", "error", "message"),
    [
        (2**44, {}, MemoryError, "need 524,288.0 GiB, and this host has"),
        (9, {"cache_load_factor": 0}, ValueError, "cache_load_factor must be above 0"),
        (9, {"cache_sets": -1}, ValueError, "cache_sets must be finite and not negative"),
    ],
)
def test_impossible_sizes_are_refused(backend, rows, options, error, message):
    with pytest.raises(error, match=message):
        make_module(backend, placed(backend, [(rows, 8, CACHED)]), **options)


@pytest.mark.gpu
def test_the_tables_take_no_device_memory_and_no_call_waits():
    before = torch.cuda.memory_allocated()
    specs = placed("cuda", [(1 << 20, 64, CACHED), (1 << 19, 64, STAGED)])
    module = TableBatchedEmbeddingBags(specs, optimizer="adam", cache_load_factor=0.1)
    assert torch.cuda.memory_allocated() - before < 0.15 * 2**20 * 64 * 4
    indices, offsets = torch.randint(1 << 19, (1000,)).cuda(), torch.arange(0, 1001, 10).cuda()
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            output = module(indices, offsets)
            module.prefetch(indices // 2, offsets)
            output.sum().backward()
            module.flush()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("is_replayed", [False, True])
@pytest.mark.parametrize("share", [0.02, 0.15, 0.5])
def test_large_prefetches_race_with_no_update(share, is_replayed):
    rows, bags, generator = 400_000, 8192, torch.Generator("cuda").manual_seed(0)
    options = {"optimizer": "exact_adagrad", "cache_sets": None, "cache_load_factor": 2 * share}
    twins = Twins("cuda", [(rows, 64, CACHED), (rows, 64, CACHED)], **options)
    draws = torch.rand(40, 2 * bags * 6, device="cuda", generator=generator)
    batches, offsets = (draws**4 * rows).long(), torch.arange(2 * bags + 1, device="cuda") * 6
    options["cache_load_factor"] = 2  # Every row fits.
    fully_cached, sums = Twins("cuda", [(rows, 64, CACHED)] * 2, **options).module, []
    indices, total, other_stream = batches[0].clone(), draws.new_zeros(()), torch.cuda.Stream()

    def step(module):
        torch.cuda._sleep(2_000_000)  # A prefetch that did not wait would run before the forward.
        output = module(indices, offsets)
        output.backward(draws[0, :128].expand(bags, 128))
        total.copy_(output.detach().sum())

    for module in (twins.module, fully_cached, twins.plain):
        graph = None
        torch.cuda.synchronize()
        for number in range(40):
            indices.copy_(batches[number])
            if is_replayed and module is twins.module and number == 3:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    step(module)
            if graph:
                module.host_rows().before_replay()
                graph.replay()
            else:
                step(module)
            with other_stream:
                module.prefetch(batches[(number + 1 + number % 7 // 6) % 40], offsets)
            sums.append(total.clone())
    torch.testing.assert_close(
        (sums[:40], contents(twins.module)), (sums[40:80], contents(fully_cached)), rtol=0, atol=0
    )
    twins.assert_same_tables()


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_cache():
    twins = Twins("cuda", ONE_WIDTH, optimizer="adam")
    indices, offsets, _ = twins.batch(4, (3, 3)).tensors("cuda")
    views = [module.split_embedding_weights()[0].data for module in (twins.module, twins.plain)]

    def step(module):
        module(indices, offsets).square().sum().backward()

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with stream:
        for module in (twins.module, twins.plain) * 2:
            step(module)
    with torch.cuda.graph(graph, stream=stream):
        step(twins.module)
    for number in range(9):
        indices.copy_(twins.batch(4, (3, 3)).tensors("cuda")[0])
        twins.prefetch(twins.batch())
        graph.replay()
        step(twins.plain)
        if number % 4 == 0:
            twins.assert_same_tables()
        if number % 3 == 1:
            for view in views:
                view.mul_(0.5)


@pytest.mark.gpu
def test_a_read_on_another_stream_is_ordered_between_the_steps():
    twins = Twins("cuda", ONE_WIDTH, optimizer="adam")
    inputs, stream = twins.batch(4, (3, 3)).tensors("cuda"), torch.cuda.Stream()
    views = [module.split_embedding_weights()[0] for module in (twins.module, twins.plain)]
    for _ in range(3):
        for module in (twins.plain, twins.module):
            output = module(*inputs)
            torch.cuda._sleep(20_000_000)
            output.sum().backward()
        with stream:
            read = views[0].clone()
        torch.cuda.synchronize()
        assert_equal(read, views[1])
