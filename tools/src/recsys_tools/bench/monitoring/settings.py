"""What `recsys bench monitoring` is asked to time."""

from dataclasses import dataclass
from enum import Enum


class Sink(str, Enum):
    jsonl = "jsonl"
    logging = "logging"
    tensorboard = "tensorboard"


@dataclass(frozen=True)
class Settings:
    device: str
    batch_sizes: list[int]
    lookup: tuple[int, int] | None  # The number of tables and the bag length; None for the DLRM.
    cuda_graphs: bool
    sink: Sink
    interval: int
    seconds: int
