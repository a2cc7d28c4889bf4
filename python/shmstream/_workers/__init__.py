"""Processes that run Python code on samples or batches, for `StreamingDataLoader`."""
