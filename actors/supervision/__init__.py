"""Keeps replicas alive, and on one version of the weights.

A shard's `heartbeat`, or `vllm_watch`, reports progress. A `watchdog` in the engine notices its
absence, or a death. The `supervisor` then starts another replica, at the weights of `history`.
"""
