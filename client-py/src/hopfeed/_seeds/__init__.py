"""A loader's seeds, and which of them a batch and a rank get."""
