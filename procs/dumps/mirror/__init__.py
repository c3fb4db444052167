"""Keeping a database current from what MusicBrainz publishes."""
