"""Decide which ranks hold what: the process groups, the plan, and fully sharded tables."""
