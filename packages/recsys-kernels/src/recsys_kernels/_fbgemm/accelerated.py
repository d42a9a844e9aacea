"""The class that `accelerate` gives to FBGEMM's module."""

from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor

from recsys_kernels._backend import HostStorage, Storage
from recsys_kernels._lookup.host_views import watch
from recsys_kernels._lookup.module import LookupModule
from recsys_kernels._options import Rates


def empty_fbgemm_cache(module: Any) -> None:
    """Write back the lines that FBGEMM has filled, here or before a state dict was saved."""
    if module.lxu_cache_weights.numel() and not module.lxu_cache_state.is_meta:
        if module.lxu_cache_state.max() >= 0:
            SplitTableBatchedEmbeddingBagsCodegen.flush(module)
        SplitTableBatchedEmbeddingBagsCodegen.reset_cache_states(module)


class AcceleratedEmbeddingBags(LookupModule, SplitTableBatchedEmbeddingBagsCodegen):
    """FBGEMM's module, storage and accessors with our forward. TorchRec recognises its tables by
    their class, so it must be a subclass."""

    _frozen_tables: frozenset[int] = frozenset()
    # torch.jit.trace first scripts FBGEMM's accessors. It must get as far as `forward`'s refusal.
    __annotations__ = dict(SplitTableBatchedEmbeddingBagsCodegen.__annotations__)
    __jit_unused_properties__ = ("step", "frozen_tables")

    @property
    def frozen_tables(self) -> frozenset[int]:
        """The positions of the tables that backward leaves alone."""
        return self._frozen_tables

    @frozen_tables.setter
    def frozen_tables(self, tables: frozenset[int]) -> None:
        self._frozen_tables = tables
        self._engine.freeze(tables)
        # recsys-pipeline captures a lookup anew when one of its buffers moves. So each choice of
        # tables has a buffer of its own, whose address no other choice can take.
        markers = self.__dict__.setdefault("frozen_markers", {frozenset(): None})
        if tables not in markers:
            markers[tables] = torch.empty(1, device=self.bounds_check_warning.device)
        self.register_buffer("frozen_marker", markers[tables], persistent=False)

    def _follow_storage(self) -> None:
        super()._follow_storage()
        self._engine.freeze(self._frozen_tables)
        for name in ("weights_uvm", "momentum1_uvm", "momentum2_uvm"):
            watch(getattr(self, name))  # FBGEMM's accessors give views of these.

    def _storage(self: Any) -> Storage:
        optimizer = self._engine.options.optimizer
        if self.use_cpu:
            flats = self.weights_host, self.momentum1_host, self.momentum2_host
        else:
            flats = self.weights_dev, self.momentum1_dev, self.momentum2_dev
        weights, momentum1, momentum2 = flats
        states = optimizer.momentum1 and momentum1, optimizer.momentum2 and momentum2
        if not self._engine.geometry.host_locations:
            return Storage(weights, *states, self.iter)
        on_host = HostStorage(
            self.weights_uvm.as_subclass(Tensor),
            self.momentum1_uvm.as_subclass(Tensor) if optimizer.momentum1 == "element" else None,
            self.momentum2_uvm.as_subclass(Tensor) if optimizer.momentum2 == "element" else None,
            self.lxu_cache_weights,  # FBGEMM's own record of it says that it is empty.
        )
        return Storage(weights, *states, self.iter, on_host)

    @torch.jit.ignore
    def split_embedding_weights(self) -> list[Tensor]:
        self.flush()
        return super().split_embedding_weights()

    @torch.jit.ignore
    def split_optimizer_states(self) -> list[list[Tensor]]:
        self.flush()
        return super().split_optimizer_states()

    @torch.jit.ignore
    def get_optimizer_buffer(self, state: str) -> Tensor:
        self.flush()
        return super().get_optimizer_buffer(state)

    def reset_embedding_weight_momentum(self, *arguments: Any, **named: Any) -> None:
        self.reset_cache_states()
        super().reset_embedding_weight_momentum(*arguments, **named)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        self.reset_cache_states()
        super()._load_from_state_dict(*arguments)
        if self._engine.host is not None:
            empty_fbgemm_cache(self)

    def _apply(self, *arguments: Any, **named: Any) -> Any:
        self.flush()
        return super()._apply(*arguments, **named)

    def _rates(self: Any) -> Rates:
        args = self.optimizer_args
        return Rates(
            self.learning_rate_tensor.item(),
            args.eps,
            args.weight_decay,
            args.beta1,
            args.beta2,
            args.momentum,
            args.eta,
            args.max_norm,
        )

    @torch.jit.ignore
    def _set_learning_rate(self, lr: float) -> float:
        super()._set_learning_rate(lr)
        self._engine.set_rates(self._rates())
        return 0.0

    def update_hyper_parameters(self, params_dict: dict[str, float]) -> None:
        super().update_hyper_parameters(params_dict)
        self._engine.set_rates(self._rates())

    def set_optimizer_step(self: Any, step: int) -> None:
        self.iter.fill_(step)  # FBGEMM's logs the old step, which waits for the device.
