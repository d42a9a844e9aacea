"""`recsys train`. Start reading at `trainer.py`; `command.py` and `job.py` lead up to it."""
