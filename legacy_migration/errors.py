"""What the package raises and warns."""

from paddle_ucx.errors import ExplainedError


class MigrationError(ExplainedError):
    """The error for a part of an old job, or a checkpoint, that cannot be carried over as it is."""


class LegacyWarning(UserWarning):
    """The warning that a job gets a stand-in for something that Paddle has removed, or a fallback."""
