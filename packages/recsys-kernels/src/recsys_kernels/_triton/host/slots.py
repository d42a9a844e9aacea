"""The slots of one location's tables: a cache, or the staging of uncached rows."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from recsys_kernels._triton import tiles
from recsys_kernels._triton.host import assignment, eviction, key_sets
from recsys_kernels._triton.host.key_sets import STRETCHES, KeySet
from recsys_kernels._triton.host.ledger import FILLED, NUMBERS, Ledger
from recsys_kernels._triton.host.transfer import Moves, move_rows
from recsys_kernels._triton.plan import Plan

# An entry of `places` is an int32, and holds twice the slot.
_MOST_SLOTS = 2**30 - 2**22
# Slots come in such groups, so that each array is aligned for wide loads.
GROUP = 8

Want = Callable[[Ledger, KeySet], None]
Arrays = Sequence[Tensor | None]  # The weights and two states. None is not on the host.


def slot_bytes(homes: Arrays, line: int) -> int:
    return line * sum(home.itemsize for home in homes if home is not None)


class Slots:
    """Any row may take any slot, with its optimizer state. Nothing here waits for the device."""

    def __init__(
        self,
        plan: Plan,
        places: Tensor,
        traffic: Tensor,
        homes: Arrays,
        room: Tensor,
        rows: int,
        line: int,
    ) -> None:
        """`room` is bytes on the device. The tables have `rows` in all, up to `line` wide."""
        self._plan, self._homes, self.rows, self.line = plan, homes, rows, line
        count = min(len(room) // slot_bytes(homes, line), rows + GROUP - 1, _MOST_SLOTS)
        self.count = count = count - count % GROUP
        self.arrays: list[Tensor | None] = []
        for home in homes:
            size = 0 if home is None else count * line * home.itemsize
            self.arrays.append(
                None if home is None else room[:size].view(home.dtype).view(-1, line)
            )
            room = room[size:]
        keys, histories = places.new_empty(count, dtype=plan.key_dtype), places.new_empty(count)
        pages = plan.page_table, plan.page_shift
        numbers = places.new_zeros(NUMBERS.value)
        self._ledger = Ledger(places, keys, histories, numbers, plan.no_key, *pages, traffic)
        self._bits = [places.new_zeros(key_sets.words(plan.no_key)) for _ in range(2)]
        # How many slots to reload. It is on the device, so that a CUDA graph's replay reads it.
        self._stale = places.new_zeros(1)
        self._failure: BaseException | None = None

    def admit(self, want: Want, ids: int, is_ahead: bool) -> None:
        """Give slots to the rows that `want` names, as long as others can leave theirs."""
        if not (ids and self.rows):
            return
        ledger, no_key = self._ledger, self._plan.no_key
        missing, leaving, decision, moves = self._scratch(min(ids, self.rows), arrivals=True)
        few = tiles.SMALL_PREFETCH_BYTES // slot_bytes(self._homes, self.line) if is_ahead else 0
        with self._all_or_never_again():
            want(ledger, missing)
            eviction.decide(ledger, missing, leaving, decision, is_ahead)
            key_sets.take_keys(missing, no_key, moves.arriving)
            key_sets.take_keys(leaving, no_key, moves.leaving)
            assignment.assign(ledger, decision, moves, is_ahead)
            self._move(moves, self._homes, few)

    def write_back(self, homes: Arrays) -> None:
        """Bring these of the arrays up to date at home. The others' changes are forgotten."""
        if self.count:
            _, changed, _, moves = self._scratch(self.count, arrivals=False)
            with self._all_or_never_again():
                assignment.find_changed(self._ledger, changed)
                key_sets.take_keys(changed, self._plan.no_key, moves.leaving)
                assignment.mark_unchanged(self._ledger, changed, moves)
                self._move(moves, homes)

    def mark_stale(self) -> None:
        """Home may be written to. No row may be newer in its slot, or become so before `reload`."""
        self._stale.copy_(self._ledger.numbers[FILLED.value])

    def reload(self) -> None:
        """Fetch the slots' rows again, if they are marked as stale."""
        if self.count:
            self._move(Moves(self._stale, None, None, self._ledger.keys), self._homes)
            self._stale.zero_()

    def vacate(self) -> None:
        with self._all_or_never_again():
            assignment.vacate(self._ledger)

    def require_whole(self) -> None:
        if self._failure is not None:
            raise RuntimeError(
                "An error stopped rows on their way between host memory and the GPU, so these "
                "tables cannot be trusted. Build the model anew, and load its last checkpoint."
            ) from self._failure

    @contextlib.contextmanager
    def _all_or_never_again(self) -> Iterator[None]:
        """Between two of these launches, a slot may hold another row than the ledger says."""
        only_records = self._ledger.keys.is_cuda and torch.cuda.is_current_stream_capturing()
        try:
            yield
        except BaseException as error:
            self._failure = None if only_records else error
            raise

    def _move(self, moves: Moves, homes: Arrays, few: int = 0) -> None:
        for home, slots in zip(homes, self.arrays, strict=True):
            if home is not None and slots is not None:
                move_rows(self._plan, moves, home, slots, few)

    def _scratch(self, rows: int, arrivals: bool) -> tuple[KeySet, KeySet, Tensor, Moves]:
        """All at once, so that running out of memory cannot leave the ledger half changed."""
        keys, sizes = self._ledger.keys, [STRETCHES.value, STRETCHES.value, 4]
        zeros = torch.zeros(
            sum(sizes) + eviction.DECISION.value, dtype=torch.int32, device=keys.device
        )
        *counts, count, decision = zeros.split_with_sizes([*sizes, eviction.DECISION.value])
        shift, most = key_sets.stretch_shift(self._plan.no_key), min(rows, self.count)
        first, second = (KeySet(*pair, shift) for pair in zip(self._bits, counts, strict=True))
        arriving = keys.new_empty(rows) if arrivals else None
        moves = Moves(count, zeros.new_empty(most), keys.new_empty(most), arriving)
        return first, second, decision, moves
