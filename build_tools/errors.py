"""The errors that the build tools show to the user, without a traceback."""


class BuildError(Exception):
    """Something is wrong, and the message says how to fix it."""


class DownloadError(BuildError):
    """pip could not fetch something that the build needs."""
