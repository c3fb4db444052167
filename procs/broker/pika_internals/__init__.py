"""Everything that leans on pika's internals. pyproject.toml caps its version for that reason."""
