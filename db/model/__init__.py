"""What the data is: its types, messages and records. Nothing here talks to PostgreSQL."""
