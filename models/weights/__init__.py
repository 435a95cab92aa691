"""Checkpoints, and how their tensors reach a shard's layers."""
