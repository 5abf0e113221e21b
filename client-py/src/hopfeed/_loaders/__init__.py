"""The base of all loaders, and the two that look like PyG's."""
