"""The logic of the commands that examine a set-up: check and verify."""
