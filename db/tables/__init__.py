"""The SQL of each table that readers use."""
