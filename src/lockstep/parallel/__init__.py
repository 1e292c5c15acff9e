"""The strategies that turn micro-batches on many ranks into one gradient."""
