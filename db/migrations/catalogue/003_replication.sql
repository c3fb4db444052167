-- Logical replication must be able to tell these tables' rows apart. This rewrites nothing.

ALTER TABLE musicbrainz.media REPLICA IDENTITY FULL;
ALTER TABLE musicbrainz.tracks REPLICA IDENTITY FULL;
ALTER TABLE musicbrainz.release_labels REPLICA IDENTITY FULL;
ALTER TABLE musicbrainz.release_events REPLICA IDENTITY FULL;
ALTER TABLE musicbrainz.series_items REPLICA IDENTITY FULL;
