"""The error that a measuring command prints in place of a traceback."""


class MeasureError(Exception):
    """Its message names the cause, and the fix where there is one."""
