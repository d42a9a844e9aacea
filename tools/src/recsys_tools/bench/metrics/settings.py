"""What `recsys bench metrics` is asked to time."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    device: str
    batch_size: int
    window_batches: int
    repeats: int
    grouped_rows: int
