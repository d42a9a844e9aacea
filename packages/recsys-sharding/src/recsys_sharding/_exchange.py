"""Pickles of 0.1.0 look for this class here."""

from recsys_sharding._sync.exchange import SyncStats as SyncStats
