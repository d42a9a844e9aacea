"""All that this package reads of TorchRec's and FBGEMM's private parts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn

from recsys_kernels._backend import Storage
from recsys_kernels._engine import Engine
from recsys_kernels._geometry import Geometry
from recsys_kernels._lookup import LookupModule
from recsys_kernels._options import Rates, UnsupportedOption, parse_options, parse_specs


class TableGroup(NamedTuple):
    """Tables that one kernel looks up. `module` is None where TorchRec uses no FBGEMM module."""

    module: Any
    tables: list[str]
    features: list[str] | None
    kind: str


def find_groups(model: nn.Module) -> Iterator[TableGroup]:
    """This rank's groups. Sharded modules keep their lookups in lists that `modules()` skips."""
    seen: set[int] = set()

    def visit(module: Any, path: str) -> Iterator[TableGroup]:
        if id(module) in seen or not isinstance(module, nn.Module):
            return
        seen.add(id(module))
        config = getattr(module, "_config", None)
        if hasattr(config, "embedding_tables"):
            inner = getattr(module, "emb_module", None)
            seen.add(id(inner))
            names = [table.name for table in config.embedding_tables]  # type: ignore[union-attr]
            kind = f"TorchRec's {config.compute_kernel.value} kernel"  # type: ignore[union-attr]
            yield TableGroup(inner, names, config.feature_names(), kind)  # type: ignore[union-attr]
            return
        if isinstance(module, SplitTableBatchedEmbeddingBagsCodegen):
            tables = range(len(module.embedding_specs))
            names = module.table_names or [f"{path}table_{table}" for table in tables]
            yield TableGroup(module, list(names), None, type(module).__name__)
            return
        for hidden in vars(module).get("_lookups", ()):
            yield from visit(hidden, path)
        for name, child in module._modules.items():
            yield from visit(child, f"{path}{name}.")
        for name in ("embedding_bags", "embeddings"):
            unsharded = module._modules.get(name)
            if isinstance(unsharded, nn.ModuleDict) and not hasattr(module, "_lookups"):
                kinds = (nn.EmbeddingBag, nn.Embedding)
                if names := [key for key, table in unsharded.items() if isinstance(table, kinds)]:
                    yield TableGroup(None, names, None, "plain PyTorch, as it is not sharded")

    return visit(model, "")


class AcceleratedEmbeddingBags(LookupModule, SplitTableBatchedEmbeddingBagsCodegen):
    """FBGEMM's module, storage and accessors with our forward. TorchRec recognises its tables by
    their class, so it must be a subclass."""

    def _storage(self: Any) -> Storage:
        optimizer = self._engine.options.optimizer
        if self.use_cpu:
            flats = self.weights_host, self.momentum1_host, self.momentum2_host
        else:
            flats = self.weights_dev, self.momentum1_dev, self.momentum2_dev
        weights, momentum1, momentum2 = flats
        return Storage(
            weights, optimizer.momentum1 and momentum1, optimizer.momentum2 and momentum2, self.iter
        )

    def _rates(self: Any) -> Rates:
        args = self.optimizer_args
        return Rates(
            self.learning_rate_tensor.item(), *(getattr(args, name) for name in Rates._fields[1:])
        )

    def _set_learning_rate(self, lr: float) -> float:
        super()._set_learning_rate(lr)
        self._engine.set_rates(self._rates())
        return 0.0

    def update_hyper_parameters(self, params_dict: dict[str, float]) -> None:
        super().update_hyper_parameters(params_dict)
        self._engine.set_rates(self._rates())

    def set_optimizer_step(self: Any, step: int) -> None:
        self.iter.fill_(step)  # FBGEMM's logs the old step, which waits for the device.


# Attributes of FBGEMM's module that are true under an option we lack.
_LACKING = {
    "prefetch_pipeline": "prefetch_pipeline",
    "enable_raw_embedding_streaming": "enable_raw_embedding_streaming",
    "tbe_input_multiplexer": "tbe_input_multiplexer_config",
    "is_qr_tbe": "is_qr_tbe",
    "use_rowwise_bias_correction": "use_rowwise_bias_correction",
    "use_writeback_bwd_prehook": "use_writeback_bwd_prehook",
    "_used_rowwise_adagrad_with_counter": "counter_based_regularization",
    "_used_rowwise_adagrad_with_global_weight_decay": "global_weight_decay",
}


def switch(group: TableGroup) -> None:
    """Give a group our kernels, or raise `UnsupportedOption` and leave it as it was."""
    module = group.module
    if isinstance(module, AcceleratedEmbeddingBags):
        return
    if not isinstance(module, SplitTableBatchedEmbeddingBagsCodegen):
        raise UnsupportedOption(f"it runs on {group.kind}, not on FBGEMM's fused module")
    if type(module) is not SplitTableBatchedEmbeddingBagsCodegen:
        raise UnsupportedOption(f"{type(module).__name__} may change what FBGEMM's module does")
    for attribute, option in _LACKING.items():
        if getattr(module, attribute, False):
            raise UnsupportedOption(f"{option} is an FBGEMM option that is not supported")
    shapes, _ = parse_specs(module.embedding_specs, "meta")
    args = module.optimizer_args
    options = parse_options(
        weights_precision=module.weights_precision,
        output_dtype=SparseType.from_int(module.output_dtype),
        pooling_mode=module.pooling_mode,
        optimizer=module.optimizer,
        weight_decay_mode=module.weight_decay_mode,
        max_norm=args.max_norm,
        gradient_clipping=args.gradient_clipping,
        max_gradient=args.max_gradient,
        stochastic_rounding=args.stochastic_rounding,
        bounds_check_mode=module.bounds_check_mode_int,
    )
    try:
        engine = Engine(Geometry.of(shapes, module.feature_table_map), options)
    except ValueError as error:
        raise UnsupportedOption(str(error)) from None
    if tuple(module.weights_physical_offsets) != engine.geometry.first_elements[:-1]:
        raise UnsupportedOption("its tables do not lie end to end in one tensor")
    memory = "host" if module.use_cpu else "dev"
    for state in ("momentum1", "momentum2"):
        flat = getattr(module, f"{state}_{memory}")
        if getattr(options.optimizer, state) and getattr(module, f"{state}_uvm").numel():
            raise UnsupportedOption("uvm_non_rowwise_momentum is not supported")
        if getattr(options.optimizer, state) and flat.dtype.itemsize != 4:
            raise UnsupportedOption(f"optimizer_state_dtypes of {flat.dtype} are not supported")

    module.__class__ = AcceleratedEmbeddingBags
    module._start(engine, module.stats_reporter, module.uuid, group.tables, group.features)
