"""What a sequence keeps between steps: pages, state blocks and the prefix tree."""
