"""Errors, checks of arguments, and what numpy, torch and devices need."""
