"""The `ddp` strategy: torch's DistributedDataParallel, which sums in its own order."""
