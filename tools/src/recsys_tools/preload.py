"""Imported by the fork server of CPU ranks: imports torch and TorchRec, and hides their notices."""

import importlib
import logging
import os
import warnings

from recsys_tools.stack import gc_paused

# A process forked after CUDA has started cannot even ask whether there is a GPU, as Adam does.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
logging.disable(logging.WARNING)
try:
    with gc_paused(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _name in ("torch", "torch._dynamo", "torchrec", "torchrec.metrics.metric_module"):
            importlib.import_module(_name)
finally:
    logging.disable(logging.NOTSET)
