"""Exporting whole tensors: open the source, plan views of its chunks, and stream those into new files."""
