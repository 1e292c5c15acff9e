"""The `fsdp` strategy: each rank holds only its rows of the weights, gradients and optimizer state."""
