"""Weights that are stored in FP8, and so depend on their module's scales."""
