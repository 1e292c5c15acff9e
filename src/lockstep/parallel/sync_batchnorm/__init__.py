"""BatchNorm over a step's whole batch, with equal bits on any number of ranks."""
