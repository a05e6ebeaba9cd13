"""Findings, rules and diffs, as the commands print them."""
