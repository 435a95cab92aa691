"""The subcommands of scripts/bench.py. Each module has `add_options` and `run`."""
