"""Exceptions that a user can cause. Each message is one line that names the cause."""

import sys


class PointupError(Exception):
    """Base class of every error caused by the input, the options or the installation."""


class ReadError(PointupError):
    """A file is missing, corrupt, ambiguous or in an unsupported format."""


class WriteError(PointupError):
    """An output cannot be written to the requested path or in the requested format."""


class InputError(PointupError, ValueError):
    """The points or the options are invalid."""


class ModelError(PointupError):
    """A model is unknown, corrupt or from a newer release."""


class MissingExtraError(PointupError):
    """`feature` requires the optional dependencies of `extra`, which are not installed."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(feature, extra)

    def __str__(self) -> str:
        feature, extra = self.args
        # This interpreter's pip finds pointup installed, and adds only the extra's dependencies.
        python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
        return f'{feature} needs the {extra} extra: {python} -m pip install "pointup[{extra}]"'
