"""One micro-batch and one update: precision, compilation and CUDA graphs."""
