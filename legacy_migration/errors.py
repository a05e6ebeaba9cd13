"""What the package raises and warns."""

from paddle_ucx.errors import ExplainedError


class MigrationError(ExplainedError):
    """Something in an old job cannot be carried over as it is."""


class LegacyWarning(UserWarning):
    """A job uses something that Paddle has removed, and gets a stand-in."""
