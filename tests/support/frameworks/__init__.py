"""Train, save and resume one small model through each framework's own checkpoint code."""
