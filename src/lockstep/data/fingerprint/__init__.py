"""Describing a dataset by hashes, so that a resume can tell whether the data has changed."""
