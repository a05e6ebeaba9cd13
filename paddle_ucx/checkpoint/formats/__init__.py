"""One reader for each format. Each gives a `CheckpointMetadata`."""
