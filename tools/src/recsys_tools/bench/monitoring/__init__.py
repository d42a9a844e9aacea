"""`recsys bench monitoring`: what the loggers and the statistics cost."""
