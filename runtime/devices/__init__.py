"""A shard's device, and the sequences that are kept on it."""
