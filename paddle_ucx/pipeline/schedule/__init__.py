"""Schedules as data: how they are made, simulated and drawn. Nothing here imports Paddle."""
