"""What the pipeline reads inside TorchRec's sharded modules.

A TBE is a table-batched embedding module. `_common/tables.py` finds them.
"""

from collections.abc import Container, Iterator, Sequence
from typing import Any

from torch import Tensor, nn
from torchrec.distributed.batched_embedding_kernel import (
    BatchedDenseEmbedding,
    BatchedDenseEmbeddingBag,
    BatchedFusedEmbedding,
    BatchedFusedEmbeddingBag,
)
from torchrec.distributed.composable.table_batched_embedding_slice import TableBatchedEmbeddingSlice
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.fp_embeddingbag import ShardedFeatureProcessedEmbeddingBagCollection
from torchrec.distributed.mc_embeddingbag import ShardedManagedCollisionEmbeddingBagCollection
from torchrec.distributed.memory_stashing import MemoryStashingManager
from torchrec.distributed.types import ShardedModule
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.streamable import Multistreamable

from recsys_pipeline._common.contracts import is_replayable_hook
from recsys_pipeline._common.patching import overriding
from recsys_pipeline._common.tables import lookups_of, tbe_of, without_ddp, wrappers_of
from recsys_pipeline._compat import collisions, kjts
from recsys_pipeline._compat.input_dist import SENDERS
from recsys_pipeline._compat.nn_modules import children

_WRAPPERS = (
    BatchedFusedEmbeddingBag,
    BatchedFusedEmbedding,
    BatchedDenseEmbeddingBag,
    BatchedDenseEmbedding,
)
_TRACKERS = ("post_lookup_tracker_fn", "post_odist_tracker_fn", "optim_state_tracker_fn")
_STAGES = ("input_dist", "compute", "output_dist", "compute_and_output_dist")


def replicated_parameters(module: ShardedModule) -> list[nn.Parameter]:
    """Return the parameters of `module` that every rank has in full."""
    # `sharded_parameter_names` lists data-parallel tables too.
    suffixes = tuple(f".{table}.weight" for table in _data_parallel_tables(module))
    sharded = {name for name in module.sharded_parameter_names() if not name.endswith(suffixes)}
    return [parameter for name, parameter in module.named_parameters() if name not in sharded]


def _data_parallel_tables(module: nn.Module) -> list[str]:
    plan = getattr(module, "module_sharding_plan", None) or {}
    own = [name for name, table in plan.items() if table.sharding_type == "data_parallel"]
    return own + [name for _, child in children(module) for name in _data_parallel_tables(child)]


def remaps_ids(module: nn.Module) -> bool:
    """Return whether `module` pools ids after remapping them with managed collisions."""
    return _runs_as(module, ShardedManagedCollisionEmbeddingBagCollection)


def has_row_per_id(module: nn.Module) -> bool:
    """Return whether each sequence that `module` returns has exactly one row for each id."""
    return _runs_as(module, ShardedEmbeddingCollection)


def has_row_per_sample(module: ShardedModule) -> bool:
    """Return whether `module` returns pooled embeddings, with one row for each sample."""
    return _runs_as(_inner_collection(module), ShardedEmbeddingBagCollection)


def feature_of(key: str, features: Container[str]) -> str:
    """Return the feature of a sequence's key: "feature", or "feature@table" if tables share it."""
    return key if key in features else str(key).rpartition("@")[0]


def feature_processors(module: nn.Module) -> list[nn.Module]:
    """Return a sharded module's feature processors: its lookups' and its own."""
    lookups = map(without_ddp, lookups_of(_inner_collection(module)))
    found = [lookup._modules.get("_feature_processor") for lookup in lookups]
    own = module._modules.get("_feature_processors")
    found += own.values() if isinstance(own, nn.ModuleDict) else [own]
    return list(dict.fromkeys(each for each in found if each is not None))


def _runs_as(module: nn.Module, kind: type) -> bool:
    """Return whether `module` is a `kind` whose class overrides none of a lookup's stages."""
    stages = (getattr(type(module), name) is getattr(kind, name) for name in _STAGES)
    return isinstance(module, kind) and all(stages)


class Collection:
    """The parts of a sharded module that `why_not_replayable` accepts, after its first call.

    Attributes:
        module: The sharded module.
        inner: The collection that has its tables, which may be the module itself.
        is_pooled: Whether it returns pooled bags, as opposed to sequences.
        senders: The input dist of each sharding type. A module that remaps ids has its own instead.
        lookups: The lookup of each sharding type, without any DDP around it.
        ddps: The DDPs around the lookups of data-parallel tables.
        wrappers: The modules that call the TBEs.
        processors: The feature processors.
    """

    def __init__(self, module: ShardedModule) -> None:
        self.module = module
        self.inner: Any = _inner_collection(module)
        self.is_pooled = issubclass(type(self.inner), ShardedEmbeddingBagCollection)
        inner: Any = self.inner
        self.senders: list[nn.Module] = [] if remaps_ids(module) else list(inner._input_dists)
        self.output_dists: list[Any] = list(inner._output_dists)
        self.lookups = [without_ddp(lookup) for lookup in lookups_of(self.inner)]
        self.ddps = [each for each in lookups_of(self.inner) if each not in self.lookups]
        self.wrappers = [wrapper for lookup in self.lookups for wrapper in wrappers_of(lookup)]
        self.processors = feature_processors(module)

    def compute_and_output_dist(self, context: Multistreamable, received: KJTList) -> object:
        """Run the rest of forward. If the module `remaps_ids`, `received` is the result of that."""
        if remaps_ids(self.module):
            return self.module.output_dist(context, self.inner.compute(context, received))
        return self.module.compute_and_output_dist(context, received)

    @property
    def shardings(self) -> range:
        return range(len(self.senders))

    @property
    def has_raw_ids(self) -> bool:
        return "has_raw_ids" in vars(self.inner)

    @property
    def dedups(self) -> bool:
        return not self.is_pooled and self.inner._use_index_dedup

    @property
    def bytes_per_row(self) -> int:
        """About how many bytes of float32 embeddings come back for each id of a sequence, or 0."""
        return 0 if self.is_pooled else 4 * self.inner._embedding_dim

    @property
    def bytes_per_bag(self) -> int:
        """The same for each pooled bag."""
        widths = self.inner._embedding_dims if self.is_pooled else [0]
        return 4 * sum(widths) // len(widths)

    def features_per_table(self, sharding: int) -> list[int]:
        """Return how many consecutive keys each table of a sequence sharding reads."""
        tables = list(self.inner._sharding_type_to_sharding.values())[sharding].embedding_tables()
        return [table.num_features() for table in tables]

    def without_dedup(self) -> overriding:
        """Return a context in which TorchRec leaves duplicate ids in."""
        return overriding([] if self.is_pooled else [(self.inner, {"_use_index_dedup": False})])

    def rows_all_to_all(self, sharding: int) -> nn.Module:
        """Return the all-to-all inside a sequence sharding's output dist."""
        return self.output_dists[sharding]._dist


def _inner_collection(module: ShardedModule) -> nn.Module:
    if _runs_as(module, ShardedFeatureProcessedEmbeddingBagCollection):
        return module._embedding_bag_collection
    return module._embedding_module if remaps_ids(module) else module


def why_not_replayable(module: ShardedModule) -> str | None:
    """Return why TorchRec's Python for `module` must run at every step, or None.

    It checks neither hooks nor the TBEs themselves.
    """
    inner: Any = _inner_collection(module)
    if not (_runs_as(inner, ShardedEmbeddingBagCollection) or has_row_per_id(inner)):
        return "it is not a plain EmbeddingBagCollection or EmbeddingCollection"
    if remaps_ids(module) and (reason := collisions.why_not_splittable(module)):
        return reason
    for owner in (module, inner):
        patch = vars(owner).get("input_dist")
        if patch is not None and not is_replayable_hook(patch):
            return "its input_dist was replaced"
    if any(type(sender) not in SENDERS for sender in inner._input_dists):
        return "it has a sharding type of its own"
    lookups = map(without_ddp, lookups_of(inner))
    if any(type(wrapper) not in _WRAPPERS for each in lookups for wrapper in wrappers_of(each)):
        return "it has tables that are not on TorchRec's fused or dense compute kernel"
    has_tracker = any(owner.get(key) for owner, key in tracker_slots(module))
    return "it has a tracker" if has_tracker else why_stashed(module)


def why_stashed(_module: ShardedModule) -> str | None:
    return "it stashes memory" if MemoryStashingManager.is_enabled() else None


def tracker_slots(module: ShardedModule) -> list[tuple[dict[str, object], str]]:
    """Return each dict and key at which a tracker could be installed."""
    inner = _inner_collection(module)
    owners = [inner, *map(without_ddp, lookups_of(inner))]
    owners += [module._managed_collision_collection] if remaps_ids(module) else []
    return [(vars(owner), key) for owner in owners for key in _TRACKERS]


def batch_sizes_per_rank(context: Multistreamable) -> list[list[int]]:
    """Return every rank's batch size for each sharding type. The output dists depend on them."""
    return [list(sharding.batch_size_per_rank) for sharding in context.sharding_contexts]


def tables_among(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter for parameter in parameters if table_slice(parameter)]


def table_slice(parameter: Tensor) -> tuple[Tensor, slice] | None:
    """Return the flat weights that a data-parallel table is a view of, and its part of them."""
    if not isinstance(parameter, TableBatchedEmbeddingSlice):
        return None
    return parameter._original_tensor, slice(parameter._start_offset, parameter._end_offset)


def ids_by_tbe(
    module: ShardedModule, received: KJTList
) -> Iterator[tuple[nn.Module | None, KeyedJaggedTensor]]:
    """Yield each TBE with its part of `received`, the result of the input dist.

    Data-parallel tables are skipped, and `received` is not changed.
    """
    for lookup, ids in zip(lookups_of(module), received, strict=True):
        if wrappers := wrappers_of(lookup):
            parts = kjts.shallow_copy(ids).split(lookup._feature_splits)
            yield from zip(map(tbe_of, wrappers), parts, strict=True)
