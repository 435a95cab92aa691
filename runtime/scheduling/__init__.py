"""What runs in which step, and in which pages. Pure state: no torch, clock or I/O."""
