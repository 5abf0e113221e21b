"""The loaders that look like DGL's, and their blocks."""
