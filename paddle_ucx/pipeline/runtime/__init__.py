"""Running a schedule on a PipelineLayer. The watchdog's process imports this package, so it stays empty."""
