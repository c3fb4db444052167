"""Dump files and downloads as a source of records."""
