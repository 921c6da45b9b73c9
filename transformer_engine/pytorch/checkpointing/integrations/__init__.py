"""The wraps of PyTorch, and what trainers need beyond them."""
