-- What a type's standing is worked out from: see db/imports/standing.py. No large table is rewritten.

ALTER TABLE musicbrainz.ingest_imports
    ADD last_write bigint NOT NULL DEFAULT 0,
    ADD starts_over boolean NOT NULL DEFAULT false,
    ADD unreadable bigint NOT NULL DEFAULT 0,
    ADD is_unchecked boolean NOT NULL DEFAULT false,
    ADD is_pruned boolean NOT NULL DEFAULT false;
UPDATE musicbrainz.ingest_imports AS import
SET last_write = coalesce((SELECT max(id) FROM musicbrainz.ingest_sightings WHERE import_id = import.id), 0)
WHERE inserted + updated > 0;

ALTER TABLE musicbrainz.ingest_types ADD wanted_at timestamptz;
ALTER TABLE musicbrainz.ingest_held ADD import_id bigint;
CREATE INDEX ON musicbrainz.ingest_held (import_id, id) WHERE import_id IS NOT NULL;

-- Another program has deleted or overwritten rows of that table, after the import of that id had begun.
-- There is a row for each type, since each mends its own part of a shared table.
CREATE TABLE musicbrainz.ingest_damage (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    data_type text NOT NULL,
    table_name text NOT NULL,
    after_import bigint NOT NULL
);

-- It runs with its owner's rights, because whoever may delete a row need not be able to write our ledger.
CREATE FUNCTION musicbrainz.ingest_note_damage() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    last_import bigint := (SELECT coalesce(max(id), 0) FROM musicbrainz.ingest_imports);
    entities text[];  -- whose records list this row of a shared table
BEGIN
    -- The trigger's arguments are our columns, so that users can add and fill their own.
    IF TG_OP = 'UPDATE' AND NOT EXISTS (
        SELECT FROM to_jsonb(OLD) AS earlier, to_jsonb(NEW) AS later, unnest(TG_ARGV) AS own
        WHERE earlier -> own <> later -> own
    ) THEN
        RETURN NULL;
    ELSIF TG_OP <> 'TRUNCATE' AND TG_TABLE_NAME = 'external_links' THEN
        entities = ARRAY[OLD.entity_type];
    ELSIF TG_OP <> 'TRUNCATE' AND TG_TABLE_NAME = 'relationships' THEN
        entities = ARRAY[OLD.source_entity_type, OLD.target_entity_type];
    END IF;
    IF 'recording' = ANY (entities) THEN  -- most are inside releases
        entities = array_append(entities, 'release');
    END IF;
    INSERT INTO musicbrainz.ingest_damage (data_type, table_name, after_import)
    SELECT data_type, TG_TABLE_NAME::text COLLATE "default", last_import FROM musicbrainz.ingest_types
    WHERE entities IS NULL OR entities && ARRAY[data_type, left(data_type, -1)]  -- `series`, or without its s
    EXCEPT SELECT data_type, table_name, after_import FROM musicbrainz.ingest_damage;
    RETURN NULL;
END $$;
REVOKE ALL ON FUNCTION musicbrainz.ingest_note_damage FROM PUBLIC;

-- db/schema.py adds the trigger for updates, since it knows the columns.
CREATE PROCEDURE musicbrainz.ingest_watch(own_table regclass) LANGUAGE plpgsql AS $$
DECLARE
    has_entities boolean := EXISTS (SELECT FROM pg_attribute WHERE attrelid = own_table AND attname = 'mapping');
    action text := $action$
        WHEN (current_setting('brainztableinator.is_writing', true) IS DISTINCT FROM 'on')
        EXECUTE FUNCTION musicbrainz.ingest_note_damage()
    $action$;
    is_empty boolean;
BEGIN
    EXECUTE format('CREATE OR REPLACE TRIGGER ingest_note_damage AFTER DELETE ON %s FOR EACH ROW %s', own_table, action);
    EXECUTE format('CREATE OR REPLACE TRIGGER ingest_note_truncation AFTER TRUNCATE ON %s %s', own_table, action);

    EXECUTE format('SELECT NOT EXISTS (SELECT FROM %s)', own_table) INTO is_empty;
    IF has_entities AND is_empty THEN  -- it may have been emptied before it was watched
        INSERT INTO musicbrainz.ingest_damage (data_type, table_name, after_import)
        SELECT data_type, relname, max(id) FROM musicbrainz.ingest_imports, pg_class
        WHERE pg_class.oid = own_table AND inserted > 0 GROUP BY data_type, relname;
    END IF;
END $$;

CALL musicbrainz.ingest_watch('musicbrainz.artists');
CALL musicbrainz.ingest_watch('musicbrainz.labels');
CALL musicbrainz.ingest_watch('musicbrainz.release_groups');
CALL musicbrainz.ingest_watch('musicbrainz.releases');
CALL musicbrainz.ingest_watch('musicbrainz.relationships');
CALL musicbrainz.ingest_watch('musicbrainz.external_links');

-- Lets the roles that write the imports' ledger write a new table of the core too.
CREATE PROCEDURE musicbrainz.ingest_share(own_table regclass) LANGUAGE plpgsql AS $$
DECLARE
    writers text := (
        SELECT string_agg(DISTINCT grantee::regrole::text, ', ') FROM pg_class, aclexplode(relacl)
        WHERE oid = 'musicbrainz.ingest_imports'::regclass AND privilege_type = 'INSERT' AND grantee <> 0
    );
BEGIN
    IF writers IS NOT NULL THEN
        EXECUTE format('GRANT SELECT, INSERT, UPDATE, DELETE ON %s TO %s', own_table, writers);
    END IF;
END $$;
CALL musicbrainz.ingest_share('musicbrainz.ingest_damage');
