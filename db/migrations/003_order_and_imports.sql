-- One writer a type, imports that their publisher names, and the log of changes. No large table is rewritten.

-- A row that another program changes no longer matches our hashes, so its next message must rewrite it.
CREATE FUNCTION musicbrainz.ingest_distrust_row() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN NEW.mapping = NULL; RETURN NEW; END';

DO $$
DECLARE
    entity_table text;
BEGIN
    FOREACH entity_table IN ARRAY '{artists,labels,release_groups,releases}'::text[] LOOP
        -- A hash of the message with its keys sorted, beside `digest`, which is of its bytes.
        EXECUTE format('ALTER TABLE musicbrainz.%I ADD IF NOT EXISTS content_digest bigint', entity_table);
        -- It names no column, so the pipeline's schema job can still alter them.
        EXECUTE format(
            $trigger$
            CREATE OR REPLACE TRIGGER ingest_distrust_row BEFORE UPDATE ON musicbrainz.%I FOR EACH ROW
            WHEN (current_setting('brainztableinator.is_writing', true) IS DISTINCT FROM 'on')
            EXECUTE FUNCTION musicbrainz.ingest_distrust_row()
            $trigger$,
            entity_table
        );
    END LOOP;
END $$;

-- What each end's record says of the row: see `Listing` in db/tables/relationships.py. NULL is unknown.
-- The spare room lets the second end say so without touching an index.
ALTER TABLE musicbrainz.relationships
    ADD IF NOT EXISTS source_listing smallint, ADD IF NOT EXISTS target_listing smallint, SET (fillfactor = 95);

CREATE TABLE musicbrainz.ingest_types (
    data_type text PRIMARY KEY,
    holder text,
    holder_kind text,
    heard_at timestamptz,
    prefetch integer NOT NULL DEFAULT 0,
    newest_dump jsonb,
    mirror jsonb
);

-- Until now `publish` made up a version from the clock if it had none. Those say nothing about the dump.
INSERT INTO musicbrainz.ingest_types (data_type, newest_dump)
SELECT data_type, jsonb_build_object('started_at', max(made_at))
FROM musicbrainz.ingest_imports, LATERAL (
    SELECT CASE WHEN version ~ '^20\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])-([01]\d|2[0-3])[0-5]\d[0-5]\d$' THEN
        (to_date(left(version, 6), 'YYYYMM') + (substr(version, 7, 2)::int - 1) + right(version, 6)::time)
            AT TIME ZONE 'UTC'
    END
) AS parsed (made_at)
WHERE made_at NOT BETWEEN started_at - interval '1 hour' AND started_at + interval '1 hour'
GROUP BY data_type;

ALTER TABLE musicbrainz.ingest_imports
    ADD key text,
    ADD dump_version jsonb,
    ADD scope text NOT NULL DEFAULT 'unstated',
    ADD state text NOT NULL DEFAULT 'running',
    ADD reason text,
    ADD is_first boolean NOT NULL DEFAULT false,
    ADD began_after bigint NOT NULL DEFAULT 0,
    ADD outdated bigint NOT NULL DEFAULT 0,
    ADD nameless bigint NOT NULL DEFAULT 0,
    ADD extra_copies bigint NOT NULL DEFAULT 0,
    ADD source text,
    ADD has_catalogue boolean NOT NULL DEFAULT false,
    DROP closed_by,
    DROP needs_count;
CREATE UNIQUE INDEX ON musicbrainz.ingest_imports (data_type, key);

ALTER TABLE musicbrainz.ingest_sightings
    ADD data_type text,
    ADD arrival text,
    ADD seen_at timestamptz NOT NULL DEFAULT now(),
    ALTER import_id DROP NOT NULL;
UPDATE musicbrainz.ingest_sightings AS sighting
SET data_type = import.data_type,
    arrival = CASE WHEN fresh THEN 'fresh' ELSE 'repeated' END,
    seen_at = import.started_at
FROM musicbrainz.ingest_imports AS import WHERE import.id = sighting.import_id;
ALTER TABLE musicbrainz.ingest_sightings DROP fresh, DROP carry;
CREATE INDEX ON musicbrainz.ingest_sightings (data_type, id);

-- Version 2 could merge imports and count a refused message under a made-up MBID, so none of its may prune.
UPDATE musicbrainz.ingest_imports AS import SET
    version = left(version, 200),
    began_after = coalesce(
        (SELECT min(id) - 1 FROM musicbrainz.ingest_sightings WHERE import_id = import.id),
        (SELECT min(id) - 1 FROM musicbrainz.ingest_sightings WHERE import_id > import.id),
        0
    ),
    state = CASE
        WHEN completed_at IS NULL THEN 'running'
        WHEN partial THEN 'update'
        WHEN shortfall > 0 THEN 'short'
        ELSE 'doubtful'
    END,
    reason = CASE WHEN completed_at IS NOT NULL THEN 'it ended before the upgrade, so less is known of it' END,
    partial = partial OR (completed_at IS NULL AND dead_lettered > 0),
    vanished = NULL;

-- The newest hourly import that brought each record, until a later whole dump takes its place.
CREATE TABLE musicbrainz.ingest_hourly (
    data_type text,
    mbid uuid,
    import_id bigint NOT NULL,
    PRIMARY KEY (data_type, mbid)
);

-- Messages that have left the queue and are not yet where they belong: see db/held.py.
CREATE TABLE musicbrainz.ingest_held (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    data_type text NOT NULL,
    purpose text NOT NULL,
    deaths smallint NOT NULL DEFAULT 0,
    headers bytea NOT NULL,
    body bytea NOT NULL
);
ALTER TABLE musicbrainz.ingest_held ALTER body SET STORAGE EXTERNAL;
CREATE INDEX ON musicbrainz.ingest_held (data_type, purpose, id);

CREATE TABLE musicbrainz.changes (
    import_id bigint,
    changed_at timestamptz NOT NULL DEFAULT now(),
    entity_type text NOT NULL,
    mbid uuid NOT NULL,
    change text NOT NULL,
    transaction_id xid8 NOT NULL DEFAULT pg_current_xact_id()
);
CREATE INDEX ON musicbrainz.changes (transaction_id);
CREATE INDEX ON musicbrainz.changes USING brin (changed_at);

-- A role that could write the earlier bookkeeping can write this too.
DO $$
DECLARE
    writer text;
BEGIN
    FOR writer IN
        SELECT DISTINCT grantee::regrole::text FROM pg_class, aclexplode(relacl)
        WHERE oid = 'musicbrainz.ingest_imports'::regclass AND privilege_type = 'INSERT' AND grantee <> 0
    LOOP
        EXECUTE 'GRANT SELECT, INSERT, UPDATE, DELETE ON musicbrainz.ingest_types, musicbrainz.ingest_hourly,'
            ' musicbrainz.ingest_held, musicbrainz.changes TO ' || writer;
    END LOOP;
END $$;
