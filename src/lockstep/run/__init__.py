"""The run folder's format. store.py writes a run, and reader.py reads one. Nothing here knows the loop or the model."""
