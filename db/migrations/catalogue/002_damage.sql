-- The catalogue's tables tell of damage as the core's do.

ALTER PROCEDURE musicbrainz.ingest_equip RENAME TO ingest_add_own_columns;

-- Gives an entity table the columns, the triggers and the grants that every one has.
CREATE PROCEDURE musicbrainz.ingest_equip(entity_table regclass) LANGUAGE plpgsql AS $$
BEGIN
    CALL musicbrainz.ingest_add_own_columns(entity_table);
    CALL musicbrainz.ingest_watch(entity_table);
END $$;

CALL musicbrainz.ingest_watch('musicbrainz.recording_lines');
CALL musicbrainz.ingest_watch('musicbrainz.works');
CALL musicbrainz.ingest_watch('musicbrainz.areas');
CALL musicbrainz.ingest_watch('musicbrainz.places');
CALL musicbrainz.ingest_watch('musicbrainz.events');
CALL musicbrainz.ingest_watch('musicbrainz.series');
CALL musicbrainz.ingest_watch('musicbrainz.instruments');
CALL musicbrainz.ingest_watch('musicbrainz.media');
CALL musicbrainz.ingest_watch('musicbrainz.tracks');
CALL musicbrainz.ingest_watch('musicbrainz.release_labels');
CALL musicbrainz.ingest_watch('musicbrainz.release_events');
CALL musicbrainz.ingest_watch('musicbrainz.series_items');
