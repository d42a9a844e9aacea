"""A model that returns its batch, and batches that are their own numbers."""

import torch
from torch import nn

from recsys_pipeline import TrainPipeline


class Echo(nn.Module):
    """Returns `look(batch)` as its output."""

    def __init__(self, look=lambda batch: batch):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))
        self.look = look

    def forward(self, batch):
        return self.weight.square(), self.look(batch)


def echoing(device="cpu", look=lambda batch: batch, **options):
    return TrainPipeline(Echo(look).to(device), None, device, **options)


def numbered(count):
    return [torch.full((4,), number) for number in range(count)]


def steps_of(pipeline, iterator):
    return iter(lambda: pipeline.progress(iterator).tolist(), None)


def numbers(outputs):
    return [int(output[0]) for output in outputs]
