"""`recsys bench votes`: what the ranks' agreement on a step costs the host."""
