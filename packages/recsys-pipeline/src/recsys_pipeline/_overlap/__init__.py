"""Sending the next batch's ids while this batch computes."""
