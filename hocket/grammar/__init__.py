"""Schemas, regexes and tools as grammars that a shard can follow."""
