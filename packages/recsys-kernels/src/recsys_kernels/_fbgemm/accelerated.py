"""The class that `accelerate` gives to FBGEMM's table-batched embedding module (TBE)."""

from typing import TYPE_CHECKING, Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor

from recsys_kernels._backend import HostStorage, Storage
from recsys_kernels._lookup.host_views import watch
from recsys_kernels._lookup.module import LookupModule
from recsys_kernels._options import Rates

if TYPE_CHECKING:
    from fbgemm_gpu.split_embedding_codegen_lookup_invokers.lookup_args import OptimizerArgs


def empty_fbgemm_cache(tbe: SplitTableBatchedEmbeddingBagsCodegen) -> None:
    """Write back and drop the rows that FBGEMM has cached, or that a state dict has brought in."""
    if tbe.lxu_cache_weights.numel() and not tbe.lxu_cache_state.is_meta:
        if tbe.lxu_cache_state.max() >= 0:
            SplitTableBatchedEmbeddingBagsCodegen.flush(tbe)
        SplitTableBatchedEmbeddingBagsCodegen.reset_cache_states(tbe)


class AcceleratedEmbeddingBags(LookupModule, SplitTableBatchedEmbeddingBagsCodegen):
    """FBGEMM's TBE, with its storage and accessors, but with our forward and backward.

    It is a subclass because TorchRec recognises TBEs by their class. The overrides keep our cache
    and our copy of the hyperparameters consistent with what FBGEMM's accessors read and write.
    """

    if TYPE_CHECKING:  # FBGEMM's attributes, which mypy cannot see.
        weights_dev: Tensor
        weights_host: Tensor
        weights_uvm: Tensor
        momentum1_dev: Tensor
        momentum1_host: Tensor
        momentum1_uvm: Tensor
        momentum2_dev: Tensor
        momentum2_host: Tensor
        momentum2_uvm: Tensor
        lxu_cache_weights: Tensor
        iter: Tensor
        learning_rate_tensor: Tensor
        optimizer_args: OptimizerArgs

    _frozen_tables: frozenset[int] = frozenset()
    # `torch.jit.trace` first scripts FBGEMM's accessors. These two let it get past them, so that
    # the user sees the error from `forward`, which says what to do.
    __annotations__ = dict(SplitTableBatchedEmbeddingBagsCodegen.__annotations__)
    __jit_unused_properties__ = ("step", "frozen_tables")

    @property
    def frozen_tables(self) -> frozenset[int]:
        """The indices of the tables that backward does not update."""
        return self._frozen_tables

    @frozen_tables.setter
    def frozen_tables(self, tables: frozenset[int]) -> None:
        self._frozen_tables = tables
        self._engine.freeze(tables)
        # recsys-pipeline recaptures its CUDA graph when the address of a buffer changes. So each
        # set of frozen tables gets its own buffer, which is kept so that no other gets its address.
        markers = self.__dict__.setdefault("frozen_markers", {frozenset(): None})
        if tables not in markers:
            markers[tables] = torch.empty(1, device=self.bounds_check_warning.device)
        self.register_buffer("frozen_marker", markers[tables], persistent=False)

    def _adopt_storage(self) -> None:
        super()._adopt_storage()
        self._engine.freeze(self._frozen_tables)
        for name in ("weights_uvm", "momentum1_uvm", "momentum2_uvm"):
            watch(getattr(self, name))  # FBGEMM's accessors give views of these.

    def _storage(self) -> Storage:
        optimizer = self._engine.options.optimizer
        if self.use_cpu:
            arrays = self.weights_host, self.momentum1_host, self.momentum2_host
        else:
            arrays = self.weights_dev, self.momentum1_dev, self.momentum2_dev
        weights, momentum1, momentum2 = arrays
        states = optimizer.momentum1 and momentum1, optimizer.momentum2 and momentum2
        if not self._engine.geometry.host_locations:
            return Storage(weights, *states, self.iter)
        on_host = HostStorage(
            self.weights_uvm.as_subclass(Tensor),
            self.momentum1_uvm.as_subclass(Tensor) if optimizer.momentum1 == "element" else None,
            self.momentum2_uvm.as_subclass(Tensor) if optimizer.momentum2 == "element" else None,
            self.lxu_cache_weights,  # We use its memory, while FBGEMM's records say it is empty.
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

    def reset_embedding_weight_momentum(self, *args: Any, **kwargs: Any) -> None:
        self.reset_cache_states()
        super().reset_embedding_weight_momentum(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any) -> None:
        self.reset_cache_states()
        super()._load_from_state_dict(*args)
        if self._engine.host is not None:
            empty_fbgemm_cache(self)

    def _apply(self, *args: Any, **kwargs: Any) -> "AcceleratedEmbeddingBags":
        self.flush()
        return super()._apply(*args, **kwargs)

    def _rates(self) -> Rates:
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

    def set_optimizer_step(self, step: int) -> None:
        self.iter.fill_(step)  # FBGEMM's method logs the old step, which waits for the GPU.
