"""The queue of statistics that wait for a GPU, with events that the tests complete themselves."""

from unittest import mock

import pytest

from recsys_kernels._stats import in_flight


@pytest.fixture
def hooks(monkeypatch):
    """Stand-ins for `atexit.register` and `os.register_at_fork`, before any report is queued."""
    at_exit, at_fork = mock.Mock(), mock.Mock()
    monkeypatch.setattr(in_flight.atexit, "register", at_exit)
    monkeypatch.setattr(in_flight.os, "register_at_fork", at_fork)
    in_flight._register_process_hooks.cache_clear()
    yield at_exit, at_fork
    in_flight._register_process_hooks.cache_clear()
    in_flight.pending.clear()


def enqueue(*is_ready):
    """Queue a report whose event gives these answers, and return its function."""
    event, report = mock.Mock(**{"query.side_effect": is_ready}), mock.Mock()
    in_flight.enqueue(in_flight.PendingReport(event, report, pytest.fail))
    return report


def test_the_first_report_registers_an_exit_hook_that_waits_for_the_rest(hooks):
    at_exit, _ = hooks
    ready, late = enqueue(True), enqueue(False, False, True)
    in_flight.deliver_ready()
    assert (ready.call_count, late.call_count) == (1, 0)
    [((deliver,), _)] = at_exit.call_args_list
    deliver()
    assert (ready.call_count, late.call_count) == (1, 1)


def test_a_forked_child_does_not_query_its_parents_events(hooks):
    _, at_fork = hooks
    report = enqueue()
    at_fork.call_args.kwargs["after_in_child"]()
    in_flight.deliver_all()
    assert not report.called
