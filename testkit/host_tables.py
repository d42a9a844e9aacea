"""FBGEMM's TBEs with tables in host memory: for real on a GPU, and only laid out that way on a CPU.

On a CPU FBGEMM cannot run them. Once accelerated, they run in Triton's interpreter.
"""

import contextlib
import functools
from unittest import mock

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation

Stock = fbgemm.SplitTableBatchedEmbeddingBagsCodegen


@contextlib.contextmanager
def placing_tables(locations, **options):
    """Give the TBEs that are made in this block these table `locations`, whatever the plan says,
    and these constructor `options`. `locations` maps table names to `EmbeddingLocation` names."""
    construct = Stock.__init__

    @functools.wraps(construct)
    def construct_with_locations(module, embedding_specs, *arguments, table_names=None, **given):
        if locations.keys() & set(table_names or ()):
            where = [EmbeddingLocation[locations.get(name, "DEVICE")] for name in table_names]
            embedding_specs = [
                (rows, dim, location, fbgemm.ComputeDevice.CUDA)
                for (rows, dim, *_), location in zip(embedding_specs, where, strict=True)
            ]
            given |= {"uvm_host_mapped": True, **options}
        construct(module, embedding_specs, *arguments, table_names=table_names, **given)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Stock, "__init__", construct_with_locations))
        if not torch.cuda.is_available():
            card = mock.Mock(warp_size=32)
            stack.enter_context(mock.patch("torch.cuda.get_device_properties", return_value=card))
            stack.enter_context(mock.patch.object(torch.ops.fbgemm, "new_unified_tensor", _plain))
            stack.enter_context(mock.patch.object(torch.ops.fbgemm, "lxu_cache_flush"))
        yield


def _plain(like, size, is_host_mapped):
    return like.new_empty(size)
