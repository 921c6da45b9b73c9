"""Keep a resumed layer in step with the updates of its scales."""
