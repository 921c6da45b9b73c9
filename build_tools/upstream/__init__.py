"""What the pull request for upstream consists of."""
