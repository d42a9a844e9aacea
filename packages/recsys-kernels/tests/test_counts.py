"""The counts behind the statistics, against plain Python."""

import random
from collections import Counter

import pytest
import torch

from recsys_kernels._engine import Engine
from recsys_kernels._geometry import Geometry

from .kit import device_of, make_module, on_each_device, on_every_backend, triton_on_cpu


def counter(backend, specs, table_map):
    """Return a function that counts each feature's ids and out-of-range ids, and each table's
    distinct rows."""
    device = device_of(backend)
    # An engine owns no tables, so these may be larger than memory.
    engine = Engine(Geometry.of(specs, table_map), make_module("cpu", [(1, 4)])._engine.options)
    if backend == "interpreter":
        with triton_on_cpu():
            engine.move_to(device)

    def count(indices, offsets, sizes=None, dtype=torch.int64):
        tensors = [torch.tensor(data, dtype=dtype, device=device) for data in (indices, offsets)]
        shape = engine.shape_of(len(indices), len(offsets), sizes)
        engine.prepare_to_count(shape, *tensors)
        read = engine.count_ids(shape, *tensors)
        assert [tensor.tolist() for tensor in tensors] == [indices, offsets]  # This also waits.
        ids, first_reads, bad = torch.tensor(read()).view(-1, 3).T.tolist()
        distinct = Counter()
        for table, rows in zip(table_map, first_reads, strict=True):
            distinct[table] += rows
        return ids, bad, [distinct[table] for table in range(len(specs))]

    return count


def expected_counts(specs, table_map, ids_per_feature):
    ids, bad, read = [], [], [set() for _ in specs]
    for table, given in zip(table_map, ids_per_feature, strict=True):
        rows, present = specs[table][0], [value for value in given if value != -1]
        ids.append(len(present))
        bad.append(sum(not 0 <= value < rows for value in present))
        read[table] |= {value for value in present if 0 <= value < rows}
    return ids, bad, [len(rows) for rows in read]


def check_random_batch(backend, seed, dtype, row_choices):
    rng, limits = random.Random(seed), torch.iinfo(dtype)
    specs = [(rng.choice(row_choices), rng.choice([4, 4, 8])) for _ in range(rng.randint(1, 4))]
    table_map = [*range(len(specs)), *rng.choices(range(len(specs)), k=rng.randint(0, 3))]
    rng.shuffle(table_map)
    batch = rng.choice([0, 1, 5, None])
    bags = [rng.randint(0, 4) if batch is None else batch for _ in table_map]
    indices = [3] * rng.choice([0, 0, 2])
    offsets, ids_per_feature = [len(indices)], []
    for table, count in zip(table_map, bags, strict=True):
        rows = specs[table][0]
        odd = [-1, -2, rows - 1, rows, rows // 2, 2**32 + 1, limits.min, limits.max]
        choices = [min(value, limits.max) for value in (*range(4), 31, 32, 63, *odd)]
        start = len(indices)
        for _ in range(count):
            indices += rng.choices(choices, k=rng.randint(0, 900 if seed < 8 else 4))
            offsets.append(len(indices))
        ids_per_feature.append(indices[start:])
    sizes = bags if batch is None else None
    counts = counter(backend, specs, table_map)(indices, offsets, sizes, dtype)
    assert counts == expected_counts(specs, table_map, ids_per_feature), seed


@on_every_backend
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_counts_match_plain_python(backend, dtype):
    for seed in range(20 if backend == "interpreter" else 100):
        check_random_batch(backend, seed, dtype, [0, 1, 2, 7, 50, 100_000])


@on_each_device
def test_rows_past_32_bits_stay_distinct(backend):
    for seed in range(20):
        check_random_batch(backend, seed, torch.int64, [50, 2**30, 2**33])


@on_each_device
def test_many_features_and_one_with_most_ids(backend):
    rng, table_map = random.Random(0), [feature % 3 for feature in range(300)]
    specs = [(3, 4), (5000, 4), (1_000_000, 4)]
    lengths = [100_000 if feature in (150, 151, 299) else feature % 50 for feature in range(300)]
    ids_per_feature = [
        [int(1.01 * specs[table][0] * rng.random() ** 4) for _ in range(length)]
        for table, length in zip(table_map, lengths, strict=True)
    ]
    indices = [value for ids in ids_per_feature for value in ids]
    offsets = [sum(lengths[:feature]) for feature in range(301)]
    counts = counter(backend, specs, table_map)(indices, offsets)
    assert counts == expected_counts(specs, table_map, ids_per_feature)


@on_every_backend
def test_out_of_bounds_offsets_count_no_id_twice(backend):
    count, rng = counter(backend, [(10, 4)] * 3, [0, 1, 2]), random.Random(0)
    for _ in range(20):
        offsets = [0, *rng.choices([-(2**62), -1, 0, 3, 7, 10, 11, 2**32 + 1, 2**62], k=6)]
        ids, bad, distinct = count(list(range(10)), offsets)
        assert (sum(ids), bad, distinct) == (10, [0, 0, 0], ids)
