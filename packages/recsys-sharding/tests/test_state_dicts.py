"""TorchRec's helpers for state dicts, on those of a model with replicas."""

import copy

import pytest
import torch
import torch.distributed as dist
from torchrec.inference.state_dict_transform import (
    state_dict_all_gather_keys,
    state_dict_gather,
    state_dict_to_device,
)

from . import kit


def helpers(kind):
    world = dist.group.WORLD
    for inter_host in (False, True):
        model = kit.build(kind, use_inter_host_allreduce=inter_host)
        kit.train_step(model, kit.dense_optimizer(model), 0)
        state = model.state_dict()
        whole = kit.whole_tensors(state)
        assert state_dict_all_gather_keys(state, world) == sorted(state)

        with pytest.raises(ValueError, match="overlap"):  # On every rank, so that none waits.
            state_dict_to_device(state, world, model.device)
        moved = {key: value.to(device="cpu", copy=True) for key, value in state.items()}
        torch.testing.assert_close(kit.whole_tensors(moved), whole, rtol=0, atol=0)
        for source in (state, moved):
            gathered = {key: torch.zeros_like(t, device=model.device) for key, t in whole.items()}
            state_dict_gather(source, gathered)
            if dist.get_rank() == 0:
                torch.testing.assert_close(gathered, whole, rtol=0, atol=0, check_device=False)

        moved[kit.weight_key("rows")].local_shards().clear()
        with pytest.raises(ValueError, match=r"no shard of .*rows.* for this rank"):
            model.load_state_dict(moved)
        kept = copy.deepcopy({key: value.to(model.device) for key, value in state.items()})
        kit.train_step(model, kit.dense_optimizer(model), 1)
        model.load_state_dict(kept)
        torch.testing.assert_close(kit.whole_tensors(model.state_dict()), whole, rtol=0, atol=0)


def test_torchrecs_helpers(ranks):
    ranks.run(helpers)
