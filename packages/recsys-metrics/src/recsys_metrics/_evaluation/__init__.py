"""From metrics to values: finds their states, has them exchanged, and computes from the result."""
