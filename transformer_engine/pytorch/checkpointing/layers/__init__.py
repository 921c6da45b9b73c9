"""Take the FP8 state of a module or an operation, and apply one."""
