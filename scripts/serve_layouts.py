"""Where resume_test.py finds the layouts."""

from benchmarks.programs.serve_layouts import LAYOUTS, launch

__all__ = ["LAYOUTS", "launch"]
