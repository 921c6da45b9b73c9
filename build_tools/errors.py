"""The errors that the build tools show to the user, without a traceback."""


class BuildError(Exception):
    """Something is wrong, and the message says how to fix it."""
