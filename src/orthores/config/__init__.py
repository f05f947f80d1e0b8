"""Finding and reading YAML configs."""

__all__: list[str] = []
