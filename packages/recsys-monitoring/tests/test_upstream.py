"""What this package relies on in other libraries without their documentation's promise."""

import inspect
import io
import logging
import sys
from unittest import mock

import pytest
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from tensorboard.compat.proto import event_pb2
from tensorboard.compat.tensorflow_stub import pywrap_tensorflow
from tensorboard.summary.writer.record_writer import RecordWriter

import recsys_monitoring
from recsys_monitoring._fbgemm import TBEStatsReporter, is_random_id, parse_series
from recsys_monitoring._reporter import StatsReporter
from recsys_monitoring._sinks import tensorboard
from testkit.upstream import assert_upstream_has

from .test_stats_reporter import stock_module, train


def test_every_attribute_that_is_read_exists():
    event = event_pb2.Event()
    module = stock_module(None, None)
    assert_upstream_has(
        recsys_monitoring,
        [
            (dist, "is_initialized"),
            (logging.getLogger(), "_log"),
            (sys, "_getframe"),
            (module, "last_reported_step split_embedding_weights step"),
            (pywrap_tensorflow, "crc32c"),
            (event, "wall_time step file_version"),
            (event.summary.value.add(), "tag simple_value"),
        ],
        # Endings of metrics' names.
        elsewhere=["_bytes", "_count", "_hit_rate", "_rows", "_seconds"],
    )


@pytest.mark.parametrize("method", sorted(TBEStatsReporter.__abstractmethods__))
def test_the_reporter_takes_every_argument_that_fbgemm_may_pass(method):
    theirs, ours = (
        list(inspect.signature(getattr(kind, method)).parameters)
        for kind in (TBEStatsReporter, StatsReporter)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize("names", [None, ["user"], ["item", "user"]])
def test_fbgemm_joins_table_names_as_they_are_parsed(names):
    joined = SplitTableBatchedEmbeddingBagsCodegen.get_table_name_for_logging(names)
    (series,) = parse_series((("tbe.ids", joined),), "module")
    assert series.tables == tuple(names or ())


def test_fbgemm_reports_under_a_uuid_and_with_its_table_names():
    reporter = mock.Mock()
    train(stock_module(mock.Mock(create_reporter=lambda: reporter), ["user"] * 2), 1)
    reports = [call.kwargs for call in reporter.report_data_amount.call_args_list]
    assert {(is_random_id(r["tbe_id"]), r["embedding_id"]) for r in reports} == {(True, "user")}


@pytest.mark.parametrize("message", [b"", b"one", bytes(range(256)) * 20], ids=len)
def test_a_record_is_the_one_that_tensorboard_writes(message):
    theirs = io.BytesIO()
    RecordWriter(theirs).write(message)
    assert tensorboard._record(message) == theirs.getvalue()
