"""Make the FP8 state in a state dict follow the weights beside it."""
