"""How an incremental checkpoint builds on earlier ones, which is the "chain" of its manifest.

A shard is stored as blocks of all its rows, and as patches with the rows that later saves found
changed. Each manifest lists all of them, in whichever folder they lie, so a load needs only data
files from the earlier folders.
"""

import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

# A chain ends at this many incremental saves, or before they add up to half of a full one. Both
# keep its restore under twice the time of a full checkpoint's.
MAX_LINKS = 16
MAX_SHARE = 0.5


class Stored(NamedTuple):
    """A block or a patch: the part of the full tensor that it spans, and where its bytes lie."""

    offsets: Sequence[int]
    sizes: Sequence[int]
    file: str  # Relative to the checkpoint's folder.
    start: int
    length: int

    @property
    def end_row(self) -> int:
        return self.offsets[0] + self.sizes[0]


class StoredShard(NamedTuple):
    """All that is stored of a shard whose rows are tracked."""

    key: str
    digest: int  # Of its rows' hashes. A rank whose record has this one may add patches.
    blocks: list[Stored]
    patches: list[list[Stored]]  # Those of each save, oldest first, in the order of their rows.

    def parts(self) -> Iterator[Stored]:
        return (part for parts in (self.blocks, *self.patches) for part in parts)

    def seen_from_sibling(self, folder: str) -> "StoredShard":
        """Return the same shard, with the paths that a checkpoint beside `folder` uses."""

        def moved(parts: Iterable[Stored]) -> list[Stored]:
            return [part._replace(file=sibling_path(folder, part.file)) for part in parts]

        return self._replace(blocks=moved(self.blocks), patches=[*map(moved, self.patches)])


class Chain(NamedTuple):
    """A checkpoint's place in its chain, and its tracked shards by name. JSON has it as a list."""

    links: int  # The incremental saves since the last full one, this one included.
    nbytes: int  # What those saves have written.
    shards: dict[str, StoredShard]

    @classmethod
    def parse(cls, saved: Sequence[Any]) -> "Chain":
        def parts(lists: Iterable[Sequence[Any]]) -> list[Stored]:
            return [*map(Stored._make, lists)]

        links, nbytes, shards = saved
        parsed = {
            name: StoredShard(key, digest, parts(blocks), [*map(parts, patches)])
            for name, (key, digest, blocks, patches) in shards.items()
        }
        return cls(links, nbytes, parsed)

    def file_sizes(self) -> dict[str, int]:
        """Return the bytes that each file must have at least."""
        sizes: dict[str, int] = {}
        for part in (part for shard in self.shards.values() for part in shard.parts()):
            sizes[part.file] = max(sizes.get(part.file, 0), part.start + part.length)
        return sizes


class NewShard(NamedTuple):
    """What a save has found of a tracked shard."""

    key: str
    digest: int
    is_patched: bool  # If so, it has written only patches. If not, only blocks.


class Base(NamedTuple):
    """The checkpoint that the next one may build on, with the paths that the next one uses."""

    chain: Chain
    checksums: Mapping[str, str | int]


def next_chain(
    base: Base | None, shards: Mapping[str, NewShard], written: Iterable[tuple[str, Stored]]
) -> Chain:
    """Return the chain of a save that has `written` these parts, each with its shard's name."""
    parts: dict[str, list[Stored]] = {}
    for name, part in written:
        parts.setdefault(name, []).append(part)
    stored = {}
    for name, (key, digest, is_patched) in shards.items():
        own = parts.get(name, [])
        if base and is_patched:
            old = base.chain.shards[name]
            stored[name] = StoredShard(key, digest, old.blocks, [*old.patches, own])
        else:
            stored[name] = StoredShard(key, digest, own, [])
    if not base or not any(shard.is_patched for shard in shards.values()):
        return Chain(0, 0, stored)
    nbytes = sum(part.length for own in parts.values() for part in own)
    return Chain(base.chain.links + 1, base.chain.nbytes + nbytes, stored)


def sibling_path(folder: str, file: str) -> str:
    """Return the path that a checkpoint beside `folder` has for one of that folder's paths."""
    return posixpath.normpath(posixpath.join("..", folder, file))


def needed_folders(files: Iterable[str]) -> set[str]:
    """Return the names of the other checkpoints among these paths of a checkpoint's files."""
    return {file.split("/")[1] for file in files if file.startswith("../")}
