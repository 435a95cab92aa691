"""Hocket beside its peers on the standard workloads."""
