"""A dataset's streams, their native reader, and the samples that are selected from them."""
