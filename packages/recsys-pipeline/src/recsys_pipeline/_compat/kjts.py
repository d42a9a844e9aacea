"""The tensors and caches inside a `KeyedJaggedTensor` (KJT)."""

from collections.abc import Callable
from typing import NoReturn

import torch
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor


def tensors(kjt: KeyedJaggedTensor) -> list[torch.Tensor]:
    """Return the tensors that `kjt` has on its device, without computing lengths or offsets."""
    inverse = kjt._inverse_indices
    parts = (
        kjt._values,
        kjt._weights,
        kjt._lengths,
        kjt._offsets,
        None if inverse is None else inverse[1],
    )
    return [part for part in parts if part is not None]


def bag_sizes(kjt: KeyedJaggedTensor | JaggedTensor) -> torch.Tensor | None:
    """Return the lengths, or else the offsets. Their shape depends only on the batch size."""
    return kjt._lengths if kjt._lengths is not None else kjt._offsets


def has_lengths(kjt: KeyedJaggedTensor | JaggedTensor) -> bool:
    return kjt._lengths is not None


def cached_sizes(kjt: KeyedJaggedTensor | JaggedTensor) -> dict[str, torch.Tensor]:
    """Return those of the lengths and offsets that exist now, by the method that gives each."""
    both = {"lengths": kjt._lengths, "offsets": kjt._offsets}
    return {name: tensor for name, tensor in both.items() if tensor is not None}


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
    if (strides := kjt._stride_per_key_per_rank) is not None:
        kjt._stride_per_key_per_rank = strides.clone()  # `to` leaves it shared with the loader's.
        kjt._stride_per_key = kjt._stride_per_key or list(map(sum, strides.tolist()))
    original = host_originals.get(id(bag_sizes(kjt)))
    if kjt._length_per_key is None and original is not None:
        host = shallow_copy(kjt)
        host._lengths, host._offsets = (original, None) if has_lengths(kjt) else (None, original)
        kjt._length_per_key = host.length_per_key()


def forget_counts(kjt: KeyedJaggedTensor) -> None:
    """Drop the cached number of ids for each key."""
    kjt._length_per_key = kjt._offset_per_key = None


def known_counts(kjt: KeyedJaggedTensor) -> list[int] | None:
    """Return the number of ids of each key, or None if that would read the device."""
    return kjt._length_per_key


def host_strides(kjt: KeyedJaggedTensor) -> torch.Tensor | None:
    """Return the CPU tensor with a variable batch's sizes."""
    return kjt._stride_per_key_per_rank


def set_counts(kjt: KeyedJaggedTensor, counts: list[int]) -> None:
    kjt._length_per_key = counts


class IdsWereRead(Exception):
    """Raised when code asks a sealed KJT for something whose size depends on the number of ids."""


# The attributes whose sizes or values depend on the number of ids.
ID_FIELDS = ("_values", "_weights", "_length_per_key", "_offset_per_key", "_jt_dict")


class _SealedKJT(KeyedJaggedTensor):
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("__") or name[0] != "_" else IdsWereRead


def seal(keys: list[str], sizes: torch.Tensor | None, are_lengths: bool) -> KeyedJaggedTensor:
    """Return a KJT that has only `sizes`, its lengths or offsets. Its ids raise `IdsWereRead`."""
    sealed: KeyedJaggedTensor = object.__new__(_SealedKJT)
    if sizes is not None:
        kjt = KeyedJaggedTensor(keys, sizes, **{"lengths" if are_lengths else "offsets": sizes})
        vars(sealed).update(item for item in vars(kjt).items() if item[0] not in ID_FIELDS)
    return sealed
