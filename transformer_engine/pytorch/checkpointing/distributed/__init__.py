"""What DCP's planners do for FP8 state, tensor-parallel shards and experts."""
