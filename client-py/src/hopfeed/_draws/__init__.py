"""The arguments that say which neighbours and negatives are drawn."""
