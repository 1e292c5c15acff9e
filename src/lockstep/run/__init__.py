"""The run folder: checkpoints, metrics, trackers and reports."""
