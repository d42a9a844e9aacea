"""The errors that an exported program raises for cells that it cannot score as `predict` does."""

import re
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor


class Refusal(Enum):
    """A reason to refuse a batch. The value is the error's message."""

    NOT_UTF_8 = "an id is not UTF-8 text, or was cut off inside a character"
    EXPONENT = "an id is a number with an exponent; write out its digits"
    AMBIGUOUS = "an id such as 1,234 may be a whole number or a fraction; write 1234 or 1.234"
    IOTA = "a Greek id has an iota subscript and separate accents; give it in NFC form"
    NUMBER_AS_TEXT = "a number is given only as text; give its value in `numbers`"
    INFINITE = "a number is infinite or too large"
    TIME = "a time is not written as 2027-01-31, 23:59, 2027-01-31 23:59 or with an offset +02:00"
    UNIX_TIME = "a number for a time is no Unix time from 1977 to 2200"
    DIGIT_TIME = "a number for a time does not have the form that inputs.json gives in `times`"


_BY_CODE = dict(enumerate(Refusal, 1))


@dataclass
class Refusals:
    """Collects refusals on the device, so that the host waits for it only once."""

    code: Tensor  # The last refusal's key in `_BY_CODE`, or 0.

    def add(self, marked: Tensor, refusal: Refusal) -> None:
        """Record `refusal` if any element of `marked` is true."""
        self.code = self.code.masked_fill(marked.any(), list(Refusal).index(refusal) + 1)

    def raise_any(self) -> None:
        """Raise if a refusal was recorded.

        The check runs on the host, since a failed assert on a GPU would leave it unusable.
        """
        found = self.code.item()
        for code in _BY_CODE:
            torch._check(found != code)


def name_refusals(program: torch.export.ExportedProgram) -> None:
    """Give the traced checks of `raise_any` their messages, in place of tracing's formulas."""
    check = torch.ops.aten._assert_scalar.default
    for node in program.graph.find_nodes(op="call_function", target=check):
        if found := re.search(r"Ne\(u\d+, (\d+)\)", node.args[1]):
            node.update_arg(1, _BY_CODE[int(found[1])].value)
