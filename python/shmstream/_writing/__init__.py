"""Writing and merging MDS datasets."""
