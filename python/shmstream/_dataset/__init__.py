"""The dataset, and the subsets, mixtures and generated data that build on it."""
