"""The loader: its workers, its copies to a device, and its figures."""
