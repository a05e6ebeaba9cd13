"""Carrying out a plan: threads, staging buffers, conversions and checksums."""
