"""The parts of fault_test.py."""
