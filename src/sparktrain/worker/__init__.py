"""Local steps, scoring and prediction on one shard."""
