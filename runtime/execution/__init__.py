"""Running a step on one shard's device."""
