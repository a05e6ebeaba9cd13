"""Reading a data loader from a position that can be saved and restored."""
