"""`recsys train`.

`command.py` parses the options, `job.py` reads the files and opens the run folder, `launch.py`
starts the ranks, and each rank runs `trainer.py`, which is the place to start reading.
"""
