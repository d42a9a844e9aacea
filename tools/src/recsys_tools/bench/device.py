"""The `--device` option of every benchmark."""

from enum import Enum


class Device(str, Enum):
    cpu = "cpu"
    cuda = "cuda"
