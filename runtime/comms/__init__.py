"""Tensors on their way between shards: collectives, pipelines and KV transfers."""
