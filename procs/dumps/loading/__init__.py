"""Writing dump files straight into PostgreSQL."""
