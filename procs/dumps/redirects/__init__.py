"""Merged MBIDs, which only MusicBrainz's PostgreSQL dump has."""
