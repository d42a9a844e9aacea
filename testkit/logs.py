"""Catching log records on a rank, where pytest's `caplog` is not at hand."""

import contextlib
import logging


@contextlib.contextmanager
def logged(name="recsys_pipeline", level=logging.INFO):
    """The records that reach the logger `name`."""
    records, handler, logger = [], logging.Handler(), logging.getLogger(name)
    handler.emit = records.append
    previous = logger.level
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield records
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous)
