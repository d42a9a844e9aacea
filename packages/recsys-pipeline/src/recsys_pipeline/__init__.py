"""An overlapped training pipeline for TorchRec, without fx tracing."""

from recsys_pipeline._batch import batch_nbytes
from recsys_pipeline._input.loading_thread import DataLoadingThread
from recsys_pipeline._pipeline import TrainPipeline

__all__ = ["DataLoadingThread", "TrainPipeline", "batch_nbytes"]
