-- Whether a mirror is current, for any client. db/mirror_status.py notes the standing, and this ages it.

ALTER TABLE musicbrainz.ingest_types ADD checked jsonb;

CREATE FUNCTION musicbrainz.ingest_why_overdue(checked jsonb) RETURNS text STABLE RETURN (
    SELECT format('its newest data is %s days old', floor(age / 86400)) || CASE
        WHEN asked IS NULL THEN ''
        WHEN asked > 86400 THEN format(', and sync has not reached the server for %s days', floor(asked / 86400))
        WHEN checked ->> 'reason' IS NULL THEN ', and the server has nothing newer'
        ELSE ', and ' || (checked ->> 'reason')
    END
    FROM (VALUES (
        extract(epoch FROM now()) - (checked ->> 'as_of')::numeric,
        extract(epoch FROM now()) - (checked ->> 'asked_at')::numeric
    )) AS seconds (age, asked)
    WHERE age > (checked ->> 'max_age')::numeric
);
GRANT EXECUTE ON FUNCTION musicbrainz.ingest_why_overdue TO PUBLIC;

CREATE VIEW musicbrainz.mirror_status AS
SELECT
    CASE data_type WHEN 'series' THEN data_type ELSE left(data_type, -1) END AS entity_type,
    checked ->> 'dump' AS dump,
    to_timestamp((checked ->> 'dump_time')::float8) AS dump_time,
    to_timestamp((checked ->> 'asked_at')::float8) AS checked_at,
    reason IS NULL AS is_current,
    reason
FROM musicbrainz.ingest_types AS own, LATERAL (
    SELECT coalesce(
        CASE WHEN checked IS NULL THEN 'no sync has looked at it yet' END,
        musicbrainz.ingest_why_overdue(checked),
        checked ->> 'reason',
        (
            SELECT 'another program has deleted or overwritten rows of ' || min(table_name)
            FROM musicbrainz.ingest_damage WHERE data_type = own.data_type AND checked -> 'tables' ? table_name
        ),
        (
            SELECT format('import %s has written to it since sync last looked', id)
            FROM musicbrainz.ingest_imports
            WHERE data_type = own.data_type AND last_write > (checked ->> 'last_sighting')::bigint
                AND (dump_version -> 'is_hourly' IS NULL OR starts_over OR state = 'failed')
            LIMIT 1
        )
    ) AS reason
) AS judged
-- Those that sync keeps current, or else those that have been loaded.
WHERE mirror IS NOT NULL
    OR (checked IS NOT NULL AND NOT EXISTS (SELECT FROM musicbrainz.ingest_types WHERE mirror IS NOT NULL));

-- Lets the roles that may read one table read another.
CREATE PROCEDURE musicbrainz.ingest_show(own_table regclass, like_table regclass) LANGUAGE plpgsql AS $$
DECLARE
    reader text;
BEGIN
    FOR reader IN
        SELECT CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END FROM pg_class, aclexplode(relacl)
        WHERE oid = like_table AND privilege_type = 'SELECT'
    LOOP
        EXECUTE format('GRANT SELECT ON %s TO %s', own_table, reader);
    END LOOP;
END $$;
CALL musicbrainz.ingest_show('musicbrainz.mirror_status', 'musicbrainz.artists');
