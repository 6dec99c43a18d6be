"""The memory of a model: its state, its growth, its place in the live layers, and its files."""
