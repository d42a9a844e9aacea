"""A `KeyedJaggedTensor` (KJT) whose shapes do not depend on how many ids it has.

Each key has a segment of fixed capacity, with its ids first and padding after them. The lengths are
the true ones, and `length_per_key()` gives the capacities. So TorchRec's code runs on it unchanged,
and `kjt[key]` is a `JaggedTensor` whose values end in zeros.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from recsys_pipeline._compat import kjts
from recsys_pipeline._graphs.constants import bounds_of, integers
from recsys_pipeline._graphs.obstacles import Obstacle, Uncapturable
from recsys_pipeline._graphs.segments import move_segments, starts_of

NO_ID = -1  # Our kernels read and train no row for it.

Arrays = tuple[Tensor, Tensor | None]  # The values and the weights.
# The bags of every key, or for a variable batch those of each key on each rank.
Strides = int | list[list[int]]


def strides_of(kjt: KeyedJaggedTensor) -> Strides:
    return kjt.stride_per_key_per_rank() if kjt.variable_stride_per_key() else kjt.stride()


def plain_kjt(
    keys: list[str], arrays: Arrays, strides: Strides, **tensors: object
) -> KeyedJaggedTensor:
    """Return an ordinary KJT. `tensors` has its lengths or offsets, and any inverse indices."""
    name = "stride" if isinstance(strides, int) else "stride_per_key_per_rank"
    return KeyedJaggedTensor(keys, *arrays, **tensors, **{name: strides})


class PaddedKJT(KeyedJaggedTensor):
    """A padded KJT. `permute` and `split` move no ids: that waits until the values are read.

    Args:
        keys: The keys.
        source: The tensors that hold the ids and their weights, in any layout.
        starts: Where each key's ids start in `source`, or None if it has the padded layout.
        lengths: The true length of each bag.
        capacities: How many ids fit in each key's segment.
        strides: The number of bags.
        inverse_indices: As for any variable batch.
    """

    _fill = 0

    def __init__(
        self,
        keys: list[str],
        source: Arrays,
        starts: Tensor | None,
        lengths: Tensor,
        capacities: Sequence[int],
        strides: Strides,
        inverse_indices: tuple[list[str], Tensor] | None = None,
    ) -> None:
        self.source, self._starts, self.strides = source, None, strides
        is_fixed = isinstance(strides, int)
        bags = [strides] * len(keys) if isinstance(strides, int) else list(map(sum, strides))
        super().__init__(
            keys,
            *source,
            lengths,
            stride=strides if is_fixed else None,
            stride_per_key_per_rank=None if is_fixed else strides,
            stride_per_key=bags,
            length_per_key=list(capacities),
            inverse_indices=inverse_indices,
        )
        self._starts = starts

    @classmethod
    def from_packed(cls, kjt: KeyedJaggedTensor, capacities: Sequence[int]) -> "PaddedKJT":
        """Pad a KJT whose keys' ids lie end to end, perhaps followed by unused memory."""
        source, inverse = (kjt.values(), kjt.weights_or_none()), kjt.inverse_indices_or_none()
        padded = cls(kjt.keys(), source, None, kjt.lengths(), capacities, strides_of(kjt), inverse)
        padded._starts = padded._true_bounds[:-1]
        return padded

    @classmethod
    def adopt(cls, kjt: KeyedJaggedTensor) -> "PaddedKJT":
        """Return a KJT that other code has made from a padded one's tensors, as a `PaddedKJT`."""
        if isinstance(kjt, PaddedKJT):
            return kjt
        source, capacities = (kjt.values(), kjt.weights_or_none()), kjts.known_counts(kjt)
        if capacities is None or sum(capacities) != len(kjt.values()):
            remedy = "Pass on the input's length_per_key"
            raise Uncapturable(Obstacle("a feature processor changes the number of ids", remedy))
        return cls(kjt.keys(), source, None, kjt.lengths(), capacities, strides_of(kjt))

    @functools.cached_property
    def counts(self) -> Tensor:
        """The true number of ids of each key."""
        return self._true_bounds.diff()

    @property
    def starts(self) -> Tensor:
        """Where each key's ids start in `source`."""
        return self.segment_starts() if self._starts is None else self._starts

    @property
    def capacity(self) -> int:
        return sum(self.length_per_key())

    def segment_starts(self) -> Tensor:
        """Return where each key's segment starts in the padded layout."""
        return integers(bounds_of(self.length_per_key())[:-1], self.device())

    def moved(self, targets: Tensor, size: int, fill: int = 0) -> Arrays:
        """Return `size` ids and weights, with each key's at its element of `targets`."""
        (values, weights), spans = self.source, (self.starts, self.counts, targets, size)
        weights = None if weights is None else move_segments(weights, *spans, 0)
        return move_segments(values, *spans, fill), weights

    def padded_with(self, fill: int) -> "PaddedKJT":
        """Return a copy whose values end in `fill` instead of zeros."""
        padded = copy.copy(self)
        padded._starts, padded._fill = self.starts, fill
        return padded

    def laid_out(self) -> "PaddedKJT":
        """Move the ids into the padded layout now, and return this KJT."""
        self._laid_out()
        return self

    def packed(self) -> KeyedJaggedTensor:
        """Return an ordinary KJT with the keys' ids end to end, followed by unused memory."""
        arrays = self.moved(starts_of(self.counts), self.capacity)
        return plain_kjt(self.keys(), arrays, self.strides, lengths=self.lengths())

    def for_tbe(self, is_pooled: bool) -> KeyedJaggedTensor:
        """Return the input of one of our TBEs (table-batched embedding modules)."""
        if is_pooled:  # The ids go to the end, since the kernels ignore those before the first bag.
            shift = self.capacity - self._true_bounds[-1:]
            offsets, targets = self._true_offsets + shift, self._true_bounds[:-1] + shift
        else:  # The rows keep the padded layout: a key's first bag is its entire segment.
            bounds = integers(bounds_of(self.length_per_key()), self.device())
            bags = torch.arange(len(self.lengths()) + 1, device=self.device())
            offsets, targets = bounds[(bags + (self.stride() - 1)) // self.stride()], bounds[:-1]
        arrays = self.moved(targets, self.capacity, NO_ID)
        return plain_kjt(self.keys(), arrays, self.strides, offsets=offsets)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "PaddedKJT":
        """Return a copy in the padded layout, with `function(tensor)` for each of its tensors."""
        values, weights = self._laid_out()
        source = function(values), None if weights is None else function(weights)
        inverse = self.inverse_indices_or_none()
        inverse = inverse and (inverse[0], function(inverse[1]))
        sizes = function(self.lengths()), self.length_per_key(), self.strides
        return PaddedKJT(self.keys(), source, None, *sizes, inverse)

    # The interface of `KeyedJaggedTensor`.

    @property
    def _values(self) -> Tensor:
        return self._laid_out()[0]

    @_values.setter
    def _values(self, values: Tensor) -> None:
        self.source = values, self._laid_out()[1]

    @property
    def _weights(self) -> Tensor | None:
        return None if self.source[1] is None else self._laid_out()[1]

    @_weights.setter
    def _weights(self, weights: Tensor | None) -> None:
        self.source = self._laid_out()[0], weights

    def device(self) -> torch.device:
        return self.source[0].device

    def length_per_key(self) -> list[int]:
        return self._length_per_key

    @torch.compiler.disable  # A compiled graph would lose the attribute.
    def offsets(self) -> Tensor:
        """Return where each bag starts in `values()`. A key's padding follows its last bag."""
        device, bags = self.device(), self.stride_per_key()
        shifts = self.segment_starts() - starts_of(self.counts)
        by_bag = shifts.repeat_interleave(integers(bags, device), output_size=sum(bags))
        offsets = torch.cat([self._true_offsets[:-1] + by_bag, integers([self.capacity], device)])
        offsets.padded_kjt = self  # type: ignore[attr-defined]
        return offsets

    def permute(self, indices: list[int], indices_tensor: Tensor | None = None) -> "PaddedKJT":
        device, bags = self.device(), self.stride_per_key()
        first_bags, chosen = bounds_of(bags), [bags[index] for index in indices]
        spans = [first_bags[index] for index in indices], chosen, bounds_of(chosen)[:-1]
        starts, counts, targets = (integers(span, device) for span in spans)
        lengths = move_segments(self.lengths(), starts, counts, targets, sum(chosen), 0)
        return self._select(indices, self.starts[integers(indices, device)], lengths, self.source)

    def split(self, segments: list[int]) -> list["PaddedKJT"]:
        if segments == [len(self.keys())]:
            return [self]
        first_keys, first_bags = bounds_of(segments), bounds_of(self.stride_per_key())
        first_ids, parts = bounds_of(self.length_per_key()), []
        for first, end in itertools.pairwise(first_keys):
            (values, weights), starts = self.source, self._starts
            if starts is None:
                own = slice(first_ids[first], first_ids[end])
                values, weights = values[own], None if weights is None else weights[own]
            else:
                starts = starts[first:end]
            lengths = self.lengths()[first_bags[first] : first_bags[end]]
            parts.append(self._select(range(first, end), starts, lengths, (values, weights)))
            if "counts" in vars(self):
                parts[-1].counts = self.counts[first:end]
        return parts

    def _select(
        self, indices: Sequence[int], starts: Tensor | None, lengths: Tensor, source: Arrays
    ) -> "PaddedKJT":
        keys, capacities, strides = self.keys(), self.length_per_key(), self.strides
        strides = strides if isinstance(strides, int) else [strides[index] for index in indices]
        chosen = [capacities[index] for index in indices]
        return PaddedKJT(
            [keys[index] for index in indices], source, starts, lengths, chosen, strides
        )

    def _laid_out(self) -> Arrays:
        if self._starts is not None:
            self.source = self.moved(self.segment_starts(), self.capacity, self._fill)
            self._starts = None
        return self.source

    @functools.cached_property
    def _true_bounds(self) -> Tensor:
        """Where each key's ids would start with no padding, and then how many there are."""
        first_bags = integers(bounds_of(self.stride_per_key()), self.device())
        return self._true_offsets[first_bags].long()

    @functools.cached_property
    def _true_offsets(self) -> Tensor:
        return torch.ops.fbgemm.asynchronous_complete_cumsum(self.lengths())


def pad_bags(lengths: Tensor, bags: Tensor, capacities: Sequence[int]) -> Tensor:
    """Return a variable batch's `lengths`, with empty bags added to each key's `bags`."""
    targets = integers(bounds_of(capacities)[:-1], lengths.device)
    return move_segments(lengths, starts_of(bags), bags, targets, sum(capacities), 0)
