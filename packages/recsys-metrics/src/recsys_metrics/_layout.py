"""Pickles of 0.1.0 look for this class here."""

from recsys_metrics._exchange.layout import MetricMismatchError as MetricMismatchError
