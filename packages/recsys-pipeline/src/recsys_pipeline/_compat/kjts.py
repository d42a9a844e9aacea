"""The tensors and caches inside a `KeyedJaggedTensor` (KJT)."""

from collections.abc import Callable
from typing import NoReturn

import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor


def tensors(kjt: KeyedJaggedTensor) -> list[torch.Tensor]:
    """Return the tensors that `kjt` has now, without computing lengths or offsets."""
    inverse = kjt._inverse_indices
    parts = (
        kjt._values,
        kjt._weights,
        kjt._lengths,
        kjt._offsets,
        kjt._stride_per_key_per_rank,
        None if inverse is None else inverse[1],
    )
    return [part for part in parts if part is not None]


def bag_sizes(kjt: KeyedJaggedTensor) -> torch.Tensor | None:
    """Return the lengths, or else the offsets. Their shape depends only on the batch size."""
    return kjt._lengths if kjt._lengths is not None else kjt._offsets


def has_lengths(kjt: KeyedJaggedTensor) -> bool:
    return kjt._lengths is not None


def shallow_copy(kjt: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Return a KJT with the same tensors, whose caches are filled independently."""
    copy = object.__new__(type(kjt))
    vars(copy).update(vars(kjt))
    return copy


def map_tensors(
    kjt: KeyedJaggedTensor, function: Callable[[torch.Tensor], torch.Tensor]
) -> KeyedJaggedTensor:
    """Return a copy of `kjt` with `function(tensor)` for each tensor that `to` would move."""
    copy = shallow_copy(kjt)
    copy._jt_dict = None
    for name in ("_values", "_weights", "_lengths", "_offsets"):
        if (tensor := getattr(kjt, name)) is not None:
            setattr(copy, name, function(tensor))
    if (inverse := kjt._inverse_indices) is not None:
        copy._inverse_indices = (inverse[0], function(inverse[1]))
    return copy


def set_caches_after_copy(kjt: KeyedJaggedTensor, host_originals: dict[int, torch.Tensor]) -> None:
    """Count each key's ids from the host's lengths, so that nothing reads them off the device.

    `host_originals` maps the `id` of a copy to the host tensor it came from.
    """
    kjt._jt_dict = None  # `KeyedJaggedTensor.to` keeps this cache, with its host tensors.
    if kjt._lengths is None and kjt._offsets is not None and len(kjt._offsets) == 1:
        kjt._lengths = kjt._offsets[:0]  # TorchRec fails to derive these if there are no samples.
    original = host_originals.get(id(bag_sizes(kjt)))
    if kjt._length_per_key is None and original is not None:
        host = shallow_copy(kjt)
        host._lengths, host._offsets = (original, None) if has_lengths(kjt) else (None, original)
        kjt._length_per_key = host.length_per_key()


def forget_counts(kjt: KeyedJaggedTensor) -> None:
    """Drop the cached number of ids for each key."""
    kjt._length_per_key = kjt._offset_per_key = None


class IdsWereRead(Exception):
    """Raised when code asks a sealed KJT for something whose size depends on the number of ids."""


class _SealedKJT(KeyedJaggedTensor):
    def __getattr__(self, name: str) -> NoReturn:
        if name in _SEALED:
            raise IdsWereRead
        raise AttributeError(name)


_SEALED = ("_values", "_weights", "_length_per_key", "_offset_per_key", "_jt_dict")


def seal(kjt: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Return a copy with the keys, stride and cloned lengths. Its ids raise `IdsWereRead`."""
    sealed: KeyedJaggedTensor = object.__new__(_SealedKJT)
    vars(sealed).update({name: value for name, value in vars(kjt).items() if name not in _SEALED})
    sealed._lengths = sealed._offsets = None
    if (sizes := bag_sizes(kjt)) is not None:
        setattr(sealed, "_lengths" if has_lengths(kjt) else "_offsets", sizes.clone())
    return sealed


class _GroupedKJT(KeyedJaggedTensor):
    groups: list[KeyedJaggedTensor]

    def split(self, segments: list[int]) -> list[KeyedJaggedTensor]:
        return self.groups


def grouped(
    values: torch.Tensor, samples: int, groups: list[KeyedJaggedTensor]
) -> KeyedJaggedTensor:
    """Return a KJT whose `split` gives `groups`, without counting the ids of each key."""
    keys = [key for group in groups for key in group.keys()]  # noqa: SIM118
    combined = _GroupedKJT(keys, values, stride=samples)
    combined.groups = groups
    return combined
