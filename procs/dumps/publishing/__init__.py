"""Sending dump files to the exchanges."""
