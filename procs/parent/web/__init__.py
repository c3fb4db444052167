"""The HTTP interface: health, progress, metrics and the status page."""
