"""Tools that assemble the fork from upstream's wheel, and turn it into a pull request."""
