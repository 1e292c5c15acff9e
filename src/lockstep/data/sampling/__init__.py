"""Orders other than one shuffled pass: the user's samplers, mixtures of datasets, and buckets of like lengths."""
