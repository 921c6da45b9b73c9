"""What is stored: a state, its forms, and the keys of ranks. It needs no GPU driver."""
