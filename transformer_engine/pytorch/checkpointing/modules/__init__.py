"""Where modules keep their FP8 state, and how a loaded state gets there."""
