"""The forms of a saved state: the dict, the tensor and the pickle."""
