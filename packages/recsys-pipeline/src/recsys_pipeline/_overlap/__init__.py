"""Runs the next batch's input dist while the current batch computes."""
