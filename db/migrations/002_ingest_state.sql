-- What the service itself needs to remember.

DO $$
DECLARE
    entity_table text;
BEGIN
    FOREACH entity_table IN ARRAY '{artists,labels,release_groups,releases}'::text[] LOOP
        -- A hash of the message's bytes and the mapping that made the row; NULL in the original's rows.
        EXECUTE format(
            'ALTER TABLE musicbrainz.%I ADD IF NOT EXISTS digest bigint, ADD IF NOT EXISTS mapping smallint',
            entity_table
        );
        -- Whole messages never repeat, so sorting samples of them teaches the planner nothing.
        EXECUTE format('ALTER TABLE musicbrainz.%I ALTER data SET STATISTICS 0', entity_table);
        BEGIN
            EXECUTE format('ALTER TABLE musicbrainz.%I ALTER data SET COMPRESSION lz4', entity_table);
        EXCEPTION WHEN feature_not_supported THEN
            NULL;  -- a server built without lz4 is only slower
        END;
    END LOOP;
END $$;

CREATE TABLE musicbrainz.ingest_imports (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    data_type text NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    completed_at timestamptz,
    closed_by text,
    marker_digest bigint,
    version text,
    partial boolean NOT NULL DEFAULT false,
    inserted bigint NOT NULL DEFAULT 0,
    updated bigint NOT NULL DEFAULT 0,
    unchanged bigint NOT NULL DEFAULT 0,
    dead_lettered bigint NOT NULL DEFAULT 0,
    expected bigint,
    shortfall bigint,
    vanished bigint,
    needs_count boolean NOT NULL DEFAULT false
) WITH (fillfactor = 50);
CREATE INDEX ON musicbrainz.ingest_imports (data_type, id);

CREATE TABLE musicbrainz.ingest_sightings (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    import_id bigint NOT NULL,
    fresh boolean NOT NULL,
    carry boolean NOT NULL,
    mbids uuid[] NOT NULL
);
-- MBIDs neither compress nor repeat.
ALTER TABLE musicbrainz.ingest_sightings ALTER mbids SET STORAGE EXTERNAL, ALTER mbids SET STATISTICS 0;
CREATE INDEX ON musicbrainz.ingest_sightings (import_id, id);
