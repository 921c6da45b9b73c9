"""DCP planners that keep the FP8 state of every rank."""
