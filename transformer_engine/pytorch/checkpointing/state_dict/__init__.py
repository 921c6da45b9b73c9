"""A layer's FP8 state in a state dict: its entry, its save and its load."""
