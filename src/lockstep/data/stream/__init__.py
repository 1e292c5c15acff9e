"""Training on an iterable dataset, in the same order on any number of ranks."""
