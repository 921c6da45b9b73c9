"""Saving and restoring the FP8 state of Transformer Engine modules."""
