"""What the commands do with a run folder or a cluster, apart from training."""
