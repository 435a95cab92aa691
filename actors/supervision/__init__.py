"""Keeps replicas alive, and on one version of the weights."""
