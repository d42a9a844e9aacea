"""Compares stored values with today's, which may have more keys."""

import json

import pytest


def assert_holds(today, stored):
    _compare(json.loads(json.dumps(today)), json.loads(json.dumps(stored)), "value")


def _compare(today, stored, place):
    if isinstance(stored, dict):
        assert stored.keys() <= today.keys(), f"{place} lacks {stored.keys() - today.keys()}"
        for key, value in stored.items():
            _compare(today[key], value, f"{place}[{key!r}]")
    elif isinstance(stored, list):
        assert len(today) == len(stored), f"{place} is {today}, not {stored}"
        for index, value in enumerate(stored):
            _compare(today[index], value, f"{place}[{index}]")
    else:
        expected = pytest.approx(stored, rel=1e-4, abs=1e-6) if type(stored) is float else stored
        assert today == expected, f"{place} is {today!r}, not {stored!r}"
