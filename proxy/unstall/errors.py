"""The error that a user can put right."""


class SetupError(Exception):
    """Something is set up wrongly. The message is one line that names it and the fix; commands exit with 2."""
