-- The catalogue's second version. `catalogue_version` is NULL in a row of the first, until its line comes again.

ALTER TABLE musicbrainz.artists
    ADD area_mbid uuid, ADD begin_area_mbid uuid, ADD end_area_mbid uuid, ADD annotation text,
    ADD rating real, ADD rating_votes integer, ADD catalogue_version smallint;
ALTER TABLE musicbrainz.labels
    ADD area_mbid uuid, ADD tags jsonb, ADD annotation text,
    ADD rating real, ADD rating_votes integer, ADD catalogue_version smallint;
ALTER TABLE musicbrainz.release_groups
    ADD artist_credit_parts jsonb, ADD year integer, ADD aliases jsonb, ADD tags jsonb, ADD annotation text,
    ADD rating real, ADD rating_votes integer, ADD catalogue_version smallint;
ALTER TABLE musicbrainz.releases
    ADD artist_credit_parts jsonb, ADD year integer, ADD aliases jsonb, ADD tags jsonb, ADD annotation text,
    ADD has_back_cover boolean, ADD has_artwork boolean, ADD is_artwork_darkened boolean, ADD artwork_count integer,
    ADD catalogue_version smallint, ADD copies_digest bigint;
ALTER TABLE musicbrainz.works
    ADD language text, ADD attributes jsonb, ADD tags jsonb, ADD genres text[], ADD annotation text,
    ADD rating real, ADD rating_votes integer, ADD catalogue_version smallint;
ALTER TABLE musicbrainz.events
    ADD tags jsonb, ADD genres text[], ADD annotation text,
    ADD rating real, ADD rating_votes integer, ADD catalogue_version smallint;
ALTER TABLE musicbrainz.areas
    ADD tags jsonb, ADD genres text[], ADD annotation text, ADD catalogue_version smallint;
ALTER TABLE musicbrainz.places
    ADD tags jsonb, ADD genres text[], ADD annotation text, ADD catalogue_version smallint;
ALTER TABLE musicbrainz.series
    ADD tags jsonb, ADD genres text[], ADD annotation text, ADD catalogue_version smallint;
ALTER TABLE musicbrainz.instruments
    ADD tags jsonb, ADD genres text[], ADD annotation text, ADD catalogue_version smallint;

CREATE OR REPLACE PROCEDURE musicbrainz.ingest_equip(entity_table regclass) LANGUAGE plpgsql AS $$
BEGIN
    CALL musicbrainz.ingest_add_own_columns(entity_table);
    EXECUTE format('ALTER TABLE %s ADD catalogue_version smallint', entity_table);
    CALL musicbrainz.ingest_watch(entity_table);
END $$;

-- The table of the recordings with a line of their own becomes that of all, and takes over the view's readers.
CALL musicbrainz.ingest_show('musicbrainz.recording_lines', 'musicbrainz.recordings');
DROP VIEW musicbrainz.recordings;
DROP INDEX IF EXISTS musicbrainz.catalogue_recording_lines_artists, musicbrainz.catalogue_recording_lines_isrcs;
DROP TRIGGER ingest_distrust_row ON musicbrainz.recording_lines;
DROP TRIGGER ingest_note_damage ON musicbrainz.recording_lines;
ALTER TABLE musicbrainz.recording_lines RENAME TO recordings;
ALTER TABLE musicbrainz.recordings RENAME CONSTRAINT recording_lines_pkey TO recordings_pkey;
UPDATE musicbrainz.ingest_damage SET table_name = 'recordings' WHERE table_name = 'recording_lines';
ALTER TABLE musicbrainz.recordings
    DROP data, DROP digest, DROP content_digest, DROP catalogue_digest, DROP mapping,
    ADD has_line boolean NOT NULL DEFAULT true,
    ADD artist_credit_parts jsonb, ADD aliases jsonb, ADD tags jsonb, ADD genres text[], ADD annotation text,
    ADD rating real, ADD rating_votes integer,
    ADD links_digest bigint, ADD relationships_digest bigint, ADD digest bigint;
ALTER TABLE musicbrainz.recordings ALTER has_line SET DEFAULT false;
CREATE TRIGGER ingest_note_damage AFTER DELETE ON musicbrainz.recordings FOR EACH ROW
WHEN (current_setting('brainztableinator.is_writing', true) IS DISTINCT FROM 'on')
EXECUTE FUNCTION musicbrainz.ingest_note_damage();

INSERT INTO musicbrainz.recordings (
    mbid, name, disambiguation, length_ms, video, artist_credit, artist_mbids, isrcs, first_release_date
)
SELECT DISTINCT ON (recording_mbid)
    recording_mbid,
    coalesce(recording_name, name, ''),
    recording_disambiguation,
    recording_length_ms,
    recording_video,
    coalesce(recording_artist_credit, artist_credit),
    coalesce(recording_artist_mbids, artist_mbids),
    coalesce(recording_isrcs, '{}'),
    recording_first_release_date
FROM musicbrainz.tracks WHERE recording_mbid IS NOT NULL ORDER BY recording_mbid, ctid
ON CONFLICT (mbid) DO NOTHING;

-- The key is a serial number, because a line need not give an entry anything that tells it from the next.
ALTER TABLE musicbrainz.tracks
    DROP recording_name, DROP recording_disambiguation, DROP recording_length_ms, DROP recording_video,
    DROP recording_artist_credit, DROP recording_artist_mbids, DROP recording_isrcs,
    DROP recording_first_release_date,
    ADD artist_credit_parts jsonb,
    ADD id bigint GENERATED ALWAYS AS IDENTITY (CACHE 1000) PRIMARY KEY;
ALTER TABLE musicbrainz.media
    ADD mbid uuid, ADD disc_ids text[], ADD id bigint GENERATED ALWAYS AS IDENTITY (CACHE 100) PRIMARY KEY;
ALTER TABLE musicbrainz.release_events
    ADD area_mbid uuid, ADD id bigint GENERATED ALWAYS AS IDENTITY (CACHE 100) PRIMARY KEY;
ALTER TABLE musicbrainz.release_labels ADD id bigint GENERATED ALWAYS AS IDENTITY (CACHE 100) PRIMARY KEY;
ALTER TABLE musicbrainz.series_items ADD id bigint GENERATED ALWAYS AS IDENTITY (CACHE 100) PRIMARY KEY;

-- See db/copies.py for these two.
CREATE TABLE musicbrainz.ingest_rivals (
    mbid uuid,
    holder uuid,
    digest bigint NOT NULL,
    import_id bigint,
    copy bytea,
    PRIMARY KEY (mbid, holder)
);
CREATE INDEX ON musicbrainz.ingest_rivals (holder);
CREATE INDEX ON musicbrainz.ingest_rivals (import_id) WHERE import_id IS NOT NULL;
CREATE TABLE musicbrainz.ingest_loose (mbid uuid PRIMARY KEY);

CREATE TABLE musicbrainz.ingest_copy_runs (LIKE musicbrainz.ingest_runs INCLUDING ALL)
WITH (autovacuum_vacuum_insert_threshold = -1, toast.autovacuum_vacuum_insert_threshold = -1);
ALTER TABLE musicbrainz.ingest_copy_runs ALTER lines SET STATISTICS 0, ALTER offsets SET STATISTICS 0;

CALL musicbrainz.ingest_grant('musicbrainz.ingest_rivals');
CALL musicbrainz.ingest_grant('musicbrainz.ingest_loose');
CALL musicbrainz.ingest_grant('musicbrainz.ingest_copy_runs');
