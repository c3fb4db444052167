"""The logic of the commands that look after a set-up: check, migrate and verify."""
