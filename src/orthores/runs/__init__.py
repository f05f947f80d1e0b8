"""A Trainer and its run folder: starting, saving, stopping and resuming."""

__all__: list[str] = []
