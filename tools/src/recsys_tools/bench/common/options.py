"""The options that several benchmarks have."""

from enum import Enum
from typing import Annotated

import typer

from recsys_tools.doctor import require_working_stack

MAX_LOCAL_RANKS = 64


class Device(str, Enum):
    cpu = "cpu"
    cuda = "cuda"


RanksDevice = Annotated[Device, typer.Option(help="cpu uses gloo, cuda uses NCCL.")]
TrainingDevice = Annotated[
    Device | None, typer.Option(show_default="cuda if there is one", help="Where to train.")
]
Ranks = Annotated[
    int | None, typer.Option(min=2, max=MAX_LOCAL_RANKS, show_default="4", help="Local ranks.")
]
GroupSize = Annotated[int, typer.Option(min=1, help="Ranks in a replica.")]
InterHost = Annotated[
    bool, typer.Option("--inter-host", help="Make sharding groups of consecutive ranks.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


def choose_device(asked: Device | None) -> str:
    """Return the device type to train on, after checking that the stack works on it."""
    require_working_stack(asked.value if asked else "auto")
    import torch

    return asked.value if asked else "cuda" if torch.cuda.is_available() else "cpu"
