"""`legacy-migration compare`: running a job on the old Paddle and on this one, and comparing their steps."""
