"""Calls to a graph's replicas, and their replies."""
