"""From settings to positions in the order, and checkpoints. It is all pure functions."""
