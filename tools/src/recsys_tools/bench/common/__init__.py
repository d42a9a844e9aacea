"""What the benchmarks share. None of them imports from another."""
