"""`Publisher`: writes the rows that changed since its last update, and the dense weights."""

import contextlib
import operator
import os
import threading
import uuid
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.modules.mc_modules import ManagedCollisionModule

from recsys_sharding._adapters import sharded_model
from recsys_sharding._checkpoint.files.format import canonical
from recsys_sharding._checkpoint.files.paths import CheckpointPath
from recsys_sharding._checkpoint.files.shards import RowRecord, Shard, assign_shards
from recsys_sharding._checkpoint.files.threads import map_in_threads
from recsys_sharding._checkpoint.files.writing import writing_together
from recsys_sharding._checkpoint.save_load import (
    collect_weights,
    require_sharded,
    sync_stock_replicas,
    uncompiled,
)
from recsys_sharding._checkpoint.shield import run_shielded
from recsys_sharding._checkpoint.state.dynamic import dynamic_tables, without_ids
from recsys_sharding._common.contracts import NO_ID
from recsys_sharding._object_collectives import (
    failing_together,
    from_first_rank,
    gather,
    require_same,
)
from recsys_sharding._publishing.folders import (
    FORMAT,
    Manifest,
    Rows,
    Table,
    Update,
    UpdateFolder,
    finished_updates,
    update_folder,
)

# Files are built and read in memory. At this size the allocator reuses that memory.
FILE_BYTES = 16 << 20


class Publisher:
    """Writes updates from which a server follows a model that is being trained.

    The constructor and `publish` are collective, and an error on one rank is raised on all.

    Args:
        model: a `ModelParallel2D` or any other `DistributedModelParallel`.
        path: a folder or an fsspec URL that all ranks see, and that no other job writes to.

    Raises:
        TypeError: if the model is not sharded.
        ValueError: if `path` is invalid or differs by rank, or a table has managed collisions.
    """

    def __init__(self, model: DistributedModelParallel, path: str | os.PathLike) -> None:
        self._model = model = uncompiled(model)
        with failing_together():
            require_sharded(model)
            for name, _ in sharded_model.modules_of_type(ManagedCollisionModule, model.module):
                raise ValueError(
                    f"{name!r} has managed collisions, whose rows cannot be published by id; use "
                    "a dynamic table of recsys-kernels, or serve checkpoints"
                )
            self._root = CheckpointPath(path)
        require_same({"the updates' path": str(self._root)})
        self._record, self._publishing = RowRecord(), threading.Lock()
        # Of the last update: its id, and by name each of this rank's shards with its raw ids.
        self._last_id: str | None = None
        self._shards: dict[str, Tensor | None] = {}

    def publish(self, step: int | None = None, *, full: bool = False) -> Update:
        """Sync the replicas, and write the next update. It blocks until servers can see it.

        If a signal handler raises meanwhile, the update is finished first.

        Args:
            step: a label for servers.
            full: write every row. A publisher's first update does so in any case.

        Raises:
            TypeError: if the model's state has a value that is neither a table nor a full tensor.
            OSError: if any rank cannot write. The next update then has this one's rows too.
        """
        published = []

        def work(_: object) -> None:
            with self._publishing:
                published.append(self._publish(step, full))

        run_shielded(work)
        return published[0]

    def _publish(self, step: int | None, full: bool) -> Update:
        with failing_together():
            step = None if step is None else operator.index(step)
        require_same({"the step": step, "full": bool(full)})
        number, previous, new_id = from_first_rank(self._next_update)
        sync_stock_replicas(self._model)
        dynamic = dynamic_tables(self._model)
        weights = without_ids(collect_weights(self._model), dynamic)
        shards, values, _ = assign_shards(weights)
        tables = {
            name: Table(rows=size[0], width=size[1], dynamic=name in dynamic)
            for name in sorted(map(canonical, sharded_model.table_names(self._model)))
            if name in weights and len(size := weights[name].size()) == 2
        }
        own = [shard for shard in shards if shard.key in tables and shard.data.numel()]
        dense = [shard for shard in shards if shard.key not in tables]
        with failing_together():
            for name in [*values, *(s.key for s in dense if s.data.shape != weights[s.key].size())]:
                raise TypeError(f"{name!r} cannot be published: it is no table and no full tensor")
            changes = self._record.compare(own)
            ids = {
                s.name: dynamic[s.key].ids_by_row(*s.offsets).cpu() if s.key in dynamic else None
                for s in own
            }
        goes_on = previous == self._last_id and _kinds(ids) == _kinds(self._shards)
        full = not all(gather(goes_on and previous is not None and not full))

        def parts() -> Iterator[dict[str, Tensor]]:
            for shard in dense:
                yield {shard.key: shard.data.to("cpu", copy=True).contiguous()}
            for shard in own:
                changed, old_ids = changes[shard.name].rows, self._shards.get(shard.name)
                rows = _rows_of(shard, None if full else changed, old_ids, ids[shard.name])
                yield from (part.tensors() for part in rows)

        folder = update_folder(self._root, number)
        manifest = Manifest(
            format_version=FORMAT,
            id=new_id,
            previous=previous,
            step=step,
            full=full,
            tables=tables,
            files={},
        )
        _write(folder, manifest, parts())
        self._record.accept(changes)
        self._last_id, self._shards = new_id, ids
        return folder.describe(manifest)

    def _next_update(self) -> tuple[int, str | None, str]:
        """Return the next update's number, the last one's id if it is readable, and a new id."""
        number, last = next(finished_updates(self._root), (0, None))
        previous = None
        with contextlib.suppress(ValueError):
            previous = last.read_manifest()["id"] if last else None
        return number + 1, previous, uuid.uuid4().hex


def _kinds(shards: dict[str, Tensor | None]) -> dict[str, bool]:
    return {name: ids is None for name, ids in shards.items()}


def _rows_of(
    shard: Shard, changed: Tensor | None, old_ids: Tensor | None, ids: Tensor | None
) -> Iterator[Rows]:
    """Yield a shard's `changed` rows, or else all, in parts that fit a file.

    `old_ids` and `ids` give each row's raw id, if the table is dynamic.
    """
    first_row, first_column = shard.offsets
    evicted = torch.empty(0, dtype=torch.int64, device="cpu")
    rows = torch.arange(len(shard.data), device="cpu") if changed is None else changed
    if ids is not None:
        if changed is not None and old_ids is not None:
            reused = (ids != old_ids).nonzero().view(-1)
            rows, evicted = torch.cat([rows, reused]).unique(), old_ids[reused]
            evicted = evicted[(evicted != NO_ID) & ~torch.isin(evicted, ids[reused])]
        rows = rows[ids[rows] != NO_ID]
    for part in rows.split(max(FILE_BYTES // (shard.row_bytes + 8), 1)):
        if len(part) or len(evicted):
            vectors = shard.data.index_select(0, part.to(shard.data.device)).cpu()
            own_ids = part + first_row if ids is None else ids[part]
            yield Rows(shard.key, first_column, own_ids, vectors, evicted)
            evicted = evicted.new_empty(0)


def _files(parts: Iterable[dict[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Join consecutive parts for as long as they fit a file, and have different names."""
    file: dict[str, Tensor] = {}
    size = 0
    for part in parts:
        part_size = sum(tensor.nbytes for tensor in part.values())
        if file and (size + part_size > FILE_BYTES or file.keys() & part):
            yield file
            file, size = {}, 0
        file |= part
        size += part_size
    if file:
        yield file


def _write(folder: UpdateFolder, manifest: Manifest, parts: Iterable[dict[str, Tensor]]) -> None:
    """Write every rank's parts, and then the manifest, which gets their files. Collective."""
    rank = dist.get_rank()
    try:
        with writing_together(folder.path, None, "update"):
            if rank == 0:
                folder.clear()
        with writing_together(folder.path, None, "update"):
            own = map_in_threads(
                lambda file: folder.write_file(rank, *file), enumerate(_files(parts))
            )
    except OSError:
        with failing_together(), contextlib.suppress(Exception):
            if rank == 0:
                folder.clear()
        raise
    manifest["files"] = dict(file for files in gather(own) for file in files)
    with writing_together(folder.path, None, "update"):
        if rank == 0:
            folder.commit(manifest)
