"""Saving a run, and going on from what was saved.

A launch finds its checkpoint (starting_point.py), describes its job (identity.py), compares the two (comparison.py) and
loads the state (resume.py or branching.py). It saves through checkpointer.py, and run_record.py says how it ended.
"""
