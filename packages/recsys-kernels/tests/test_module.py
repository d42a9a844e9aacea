"""The constructor, bad input, and the module as a torch module."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch

from recsys_kernels import TableBatchedEmbeddingBags

from .kit import Pair, batch_of, make_module

SPECS = [(5, 8), (7, 4)]


def build(specs=SPECS, **options):
    return TableBatchedEmbeddingBags(specs, **{"device": "cpu", **options})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"specs": []}, "at least one table"),
        ({"specs": [(5,)]}, r"embedding_specs\[0\]"),
        ({"specs": [(5, 4), (-1, 4)]}, "table 1 has -1 rows"),
        ({"specs": [(5, 0)]}, "widths go from 1 to 4096"),
        ({"specs": [(5, 4097)]}, "widths go from 1 to 4096"),
        ({"specs": [(5.5, 4)]}, "rows of table 0 must be an integer"),
        ({"specs": [(5, 4, "managed_caching", "cpu")]}, "location=managed_caching .* on cpu"),
        ({"specs": [(5, 4, "host", "cuda")]}, "location=host"),
        ({"specs": [(5, 4, "device", "cuda")]}, "one device"),
        ({"feature_table_map": [0, 2]}, "names table 2"),
        ({"feature_table_map": [0, -1]}, "names table -1"),
        ({"feature_table_map": [0, 0]}, "table 1 no feature"),
        ({"feature_table_map": [0, 1] * 40_000}, "limit of 65535"),
        ({"pooling_mode": "none"}, r"one width, but they have \[4, 8\]"),
        ({"pooling_mode": "max"}, "choose from mean, none, sum"),
        ({"weights_precision": "int8"}, "weights_precision='int8'"),
        ({"output_dtype": torch.float64}, "output_dtype=torch.float64"),
        ({"optimizer": "madgrad"}, "optimizer='madgrad'"),
        ({"weight_decay_mode": "cowclip"}, "weight_decay_mode='cowclip'"),
        ({"learning_rate": float("nan")}, "learning_rate must be finite"),
        ({"eps": "small"}, "eps must be a number"),
        ({"beta2": 1}, "beta2 must be less than 1"),
        ({"table_names": ["a"]}, "1 names for 2 tables"),
        ({"uvm_non_rowwise_momentum": True, "optimizer": "adam"}, "uvm_non_rowwise_momentum=True"),
        ({"enable_raw_embedding_streaming": True}, "enable_raw_embedding_streaming=True"),
        ({"optimizer_state_dtypes": {"momentum1": "bf16"}}, "optimizer_state_dtypes"),
        ({"lerning_rate": 1}, "did you mean 'learning_rate'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option_is_refused_by_name(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(**arguments)


def ids(*values):
    return torch.tensor(values)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indices": [0, 1]}, "indices must be a tensor"),
        ({"indices": ids(0.0, 1.0)}, "indices must be int32 or int64"),
        ({"indices": ids([0, 1])}, r"one dimension, but has shape \(1, 2\)"),
        ({"indices": ids(0, 1).to("meta")}, "indices is on meta, but the tables are on cpu"),
        ({"indices": ids(0).expand(2_000_000_001)}, "at most 2,000,000,000 ids"),
        ({"offsets": ids(0, 1, 2).short()}, "offsets must be int32 or int64"),
        ({"offsets": ids(0, 2)}, "2 entries; 2 features need"),
        ({"offsets": ids(0)[:0]}, "0 entries"),
        ({"per_sample_weights": ids(1.0)}, "1 entries for 2 indices"),
        ({"per_sample_weights": ids(1, 1)}, "must be floats"),
        ({"feature_requires_grad": ids(1)}, "1 entries for 2 features"),
        ({"batch_size_per_feature_per_rank": [[2]]}, "1 entries for 2 features"),
        ({"batch_size_per_feature_per_rank": [[1], [1, 0]]}, "the same ranks"),
        ({"batch_size_per_feature_per_rank": [[3], [-1]]}, "negative"),
        ({"batch_size_per_feature_per_rank": [[2], [1]]}, "describes 3 bags"),
        ({"vbe_output": torch.zeros(12)}, "go together"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_batch_is_refused_before_anything_changes(changes, message):
    module = make_module("cpu", SPECS, optimizer="adam")
    before = copy.deepcopy(module.state_dict())
    with pytest.raises((TypeError, ValueError), match=message):
        module(**{"indices": ids(0, 1), "offsets": ids(0, 1, 2), **changes})
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_freed_tables_are_refused_and_not_read():
    module = build()
    module.weights.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage holds 0"):
        module(ids(0, 1), ids(0, 1, 2))


def test_strided_inputs_mixed_id_types_and_half_precision_weights():
    module = make_module("cpu", SPECS)
    first, second = (table.clone() for table in module.split_embedding_weights())
    weights = torch.tensor([2, 9, 0.5, 9], dtype=torch.float16, requires_grad=True)
    output = module(ids(4, 0, 6, 0)[::2], ids(0, 9, 1, 9, 2).int()[::2], weights[::2])
    assert torch.equal(output[0], torch.cat([2 * first[4], second[6] / 2]))
    output.sum().backward()
    expected = torch.stack([first[4].sum(), torch.tensor(0), second[6].sum(), torch.tensor(0)])
    torch.testing.assert_close(weights.grad, expected.half())


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
def test_a_copy_trains_apart_from_the_original(duplicate):
    pair = Pair("cpu", SPECS, optimizer="adam", learning_rate=0.3)
    pair.step(pair.batch(3))
    original, pair.module = pair.module, duplicate(pair.module)
    before = original.weights.clone()
    pair.step(pair.batch(3))
    assert torch.equal(original.weights, before)


def test_a_saved_state_dict_resumes_training():
    pair = Pair("cpu", SPECS, optimizer="partial_row_wise_adam")
    pair.step(pair.batch(3))
    file = io.BytesIO()
    torch.save(torch.nn.Sequential(pair.module).state_dict(), file)
    file.seek(0)
    pair.module = build(optimizer="partial_row_wise_adam")
    torch.nn.Sequential(pair.module).load_state_dict(torch.load(file, weights_only=True))
    pair.step(pair.batch(3))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"specs": [(7, 4), (5, 8)]}, r"rows_per_table is \[7, 5\] in the checkpoint"),
        ({"optimizer": "exact_adagrad"}, "Unexpected key.*momentum1"),
    ],
)
def test_a_checkpoint_of_another_module_is_refused(other, message):
    with pytest.raises(RuntimeError, match=message):
        build().load_state_dict(build(**other).state_dict())


def test_casting_a_model_leaves_the_tables_precision():
    pair = Pair("cpu", SPECS, optimizer="adam")
    torch.nn.Sequential(pair.module).half()
    assert pair.step(pair.batch(3)).dtype == torch.float32


def test_a_module_made_on_meta_can_be_filled_later():
    pair = Pair("cpu", SPECS, learning_rate=0.3)
    empty = build(device="meta", learning_rate=0.3)
    assert empty(*batch_of([[1], [2]]).tensors("meta")).shape == (1, 12)
    empty.to_empty(device="cpu").load_state_dict(pair.module.state_dict())
    pair.module = empty
    pair.step(pair.batch(3))


@pytest.mark.gpu
def test_a_module_moves_between_devices_and_defaults_to_the_gpu():
    pair = Pair("cpu", SPECS, optimizer="adam")
    for device in ("cuda:0", "cpu"):
        pair.step(pair.batch(3))
        pair.module.to(device)
        pair.device = torch.device(device)
    on_gpu = TableBatchedEmbeddingBags(SPECS, optimizer="adam")
    on_gpu.load_state_dict(pair.module.state_dict())
    pair.module, pair.device = on_gpu, torch.device("cuda:0")
    pair.step(pair.batch(3))


def test_the_module_trains_and_defers_where_fbgemm_and_torchrec_cannot_be_imported():
    script = """
import sys
sys.modules.update(fbgemm_gpu=None, torchrec=None)
import torch
from recsys_kernels import TableBatchedEmbeddingBags, defer_updates
module = TableBatchedEmbeddingBags([(2, 1)], learning_rate=2, device="cpu")
module(torch.tensor([1]), torch.tensor([0, 1])).sum().backward()
updates = defer_updates(module)
module(torch.tensor([0]), torch.tensor([0, 1])).sum().backward()
updates.step()
print(module.state_dict()["weights_host"].tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[-2.0, -2.0]\n"
