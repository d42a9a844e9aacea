"""Decide which ranks hold what: the groups, the plan, and the shares of fully sharded tables."""
