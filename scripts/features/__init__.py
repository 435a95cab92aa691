"""The parts of scripts/feature_bench.py."""
