"""What `compare` runs inside the job's processes, on both versions of Paddle.

The old environment may have Python 3.8 and NumPy 1, and has nothing of ours. So this package imports only the
standard library, NumPy and Paddle, and its modules import each other relatively.
"""
