"""Tensors on their way between shards: collectives and pipelines."""
