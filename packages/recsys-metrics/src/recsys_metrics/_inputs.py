"""Checks the tensors that a metric's `update` is given."""

import torch
from torch import Tensor
from torchmetrics import Metric


def flatten(
    metric: Metric, device: torch.device, name: str, values: Tensor, predictions: Tensor
) -> Tensor:
    """Return `values` as a vector. Raise unless they match `predictions`, and are on `device`."""
    if not isinstance(values, Tensor):
        raise TypeError(f"{name} must be a tensor, not a {type(values).__name__}")
    if values.shape != predictions.shape and values.squeeze().shape != predictions.squeeze().shape:
        raise ValueError(
            f"{name} have shape {list(values.shape)}, but predictions have shape "
            f"{list(predictions.shape)}"
        )
    if values.device != device:
        raise ValueError(
            f"{name} are on {values.device}, but {type(metric).__name__} is on {device}: "
            "move it with .to(device)"
        )
    return values.detach().reshape(-1)


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, whose replays run no Python."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
