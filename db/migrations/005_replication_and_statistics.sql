-- Logical replication needs a key on each table from which rows are deleted.
ALTER TABLE musicbrainz.changes ADD id bigint GENERATED ALWAYS AS IDENTITY (CACHE 1000) PRIMARY KEY;

-- PostgreSQL passes over an ANALYZE by any role but the owner, so a role that may fill a table borrows that right.
CREATE FUNCTION musicbrainz.ingest_analyze(own_table regclass) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
-- Our columns are MBIDs, names and a few codes, of which a small sample shows all there is.
SET default_statistics_target = 20 AS $$
DECLARE
    caller name := coalesce(nullif(current_setting('role'), 'none'), session_user);
BEGIN
    IF NOT has_table_privilege(caller, own_table, 'INSERT')
        OR (SELECT relnamespace FROM pg_class WHERE oid = own_table) <> 'musicbrainz'::regnamespace
    THEN
        RAISE insufficient_privilege USING MESSAGE = format('permission denied to analyze %s', own_table);
    END IF;
    EXECUTE format('ANALYZE %s', own_table);
END $$;
GRANT EXECUTE ON FUNCTION musicbrainz.ingest_analyze TO PUBLIC;
