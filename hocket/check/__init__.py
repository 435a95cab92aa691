"""`hocket check`: the engine beside transformers, on the machine at hand."""
