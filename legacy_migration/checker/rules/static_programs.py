"""To be written."""

RULES = ()
