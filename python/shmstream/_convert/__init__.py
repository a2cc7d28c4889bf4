"""Writing a dataset in parts, in several processes: `optimize` and `convert`."""
