-- A first load as a state that survives anything: see db/filling.py. No large table is rewritten.

ALTER TABLE musicbrainz.ingest_types ADD filled text, ADD unfinished bigint;
ALTER TABLE musicbrainz.ingest_imports ADD catalogue_version smallint NOT NULL DEFAULT 0, ADD checkpoint jsonb;
UPDATE musicbrainz.ingest_imports SET catalogue_version = 1 WHERE has_catalogue;

-- A type is filled if it has had a full import, or if another program has filled it.
INSERT INTO musicbrainz.ingest_types (data_type, filled)
SELECT data_type, min(part) FROM (
    SELECT data_type, CASE WHEN has_catalogue THEN 'catalogue' ELSE 'core' END
    FROM musicbrainz.ingest_imports WHERE state IN ('whole', 'short', 'doubtful')
    UNION ALL
    SELECT data_type, 'core' FROM (VALUES
        ('artists', EXISTS (SELECT FROM musicbrainz.artists)),
        ('labels', EXISTS (SELECT FROM musicbrainz.labels)),
        ('release-groups', EXISTS (SELECT FROM musicbrainz.release_groups)),
        ('releases', EXISTS (SELECT FROM musicbrainz.releases))
    ) AS own (data_type, has_rows)
    WHERE has_rows AND NOT EXISTS (
        SELECT FROM musicbrainz.ingest_imports WHERE data_type = own.data_type AND is_first
    )
) AS known (data_type, part) GROUP BY data_type
ON CONFLICT (data_type) DO UPDATE SET filled = excluded.filled;

-- Its rows are read once and then truncated, so vacuuming them after they are inserted would be a waste.
CREATE TABLE musicbrainz.ingest_runs (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    data_type text NOT NULL,
    table_name text NOT NULL,
    offsets integer[] NOT NULL,
    lines bytea NOT NULL
) WITH (autovacuum_vacuum_insert_threshold = -1, toast.autovacuum_vacuum_insert_threshold = -1);
-- Only what PostgreSQL has not compressed can be read in slices.
ALTER TABLE musicbrainz.ingest_runs
    ALTER lines SET STORAGE EXTERNAL, ALTER offsets SET STORAGE PLAIN,
    ALTER lines SET STATISTICS 0, ALTER offsets SET STATISTICS 0;
CREATE INDEX ON musicbrainz.ingest_runs (data_type);
CALL musicbrainz.ingest_share('musicbrainz.ingest_runs');

-- Only the owner may truncate a table, so a role that may delete its runs borrows that right.
CREATE FUNCTION musicbrainz.ingest_truncate_runs(runs regclass, data_types text[]) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = 400 AS $$
DECLARE
    caller name := coalesce(nullif(current_setting('role'), 'none'), session_user);
    has_others boolean;
BEGIN
    IF has_table_privilege(caller, runs, 'DELETE') AND runs::text ~ '^musicbrainz\.ingest_\w*runs$' THEN
        EXECUTE format('LOCK %s', runs);
        EXECUTE format('SELECT EXISTS (SELECT FROM %s WHERE data_type <> ALL ($1))', runs)
            INTO has_others USING data_types;
        IF has_others THEN
            RAISE lock_not_available;  -- which gives the lock back
        END IF;
        EXECUTE format('TRUNCATE %s', runs);
    END IF;
EXCEPTION WHEN lock_not_available THEN
    NULL;
END $$;
GRANT EXECUTE ON FUNCTION musicbrainz.ingest_truncate_runs TO PUBLIC;
