"""Writable tables on a server, and `History`."""
