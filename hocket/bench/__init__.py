"""The benchmark workloads, and running them."""
