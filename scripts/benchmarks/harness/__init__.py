"""What the benchmarks share: options, servers, engines, paired turns and tables."""
