"""What to read and what to write, as pure functions of plain data: no Paddle and no I/O."""
