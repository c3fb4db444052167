-- Merged MBIDs, and what else a database has only on request.

CREATE TABLE musicbrainz.redirects (
    mbid uuid,
    entity_type text,
    new_mbid uuid NOT NULL,
    PRIMARY KEY (mbid, entity_type)
);

CREATE FUNCTION musicbrainz.resolve(uuid) RETURNS uuid LANGUAGE sql STABLE STRICT PARALLEL SAFE
AS 'SELECT coalesce((SELECT new_mbid FROM musicbrainz.redirects WHERE mbid = $1 LIMIT 1), $1)';
COMMENT ON FUNCTION musicbrainz.resolve IS 'The new MBID for an old one, and any other unchanged.';
GRANT EXECUTE ON FUNCTION musicbrainz.resolve TO PUBLIC;

CREATE TABLE musicbrainz.ingest_extras (name text PRIMARY KEY, is_wanted boolean, state jsonb NOT NULL DEFAULT '{}');
INSERT INTO musicbrainz.ingest_extras (name) VALUES ('redirects'), ('search');

CALL musicbrainz.ingest_grant('musicbrainz.redirects');
CALL musicbrainz.ingest_grant('musicbrainz.ingest_extras');

-- Whoever may read the recordings may resolve and search them.
CALL musicbrainz.ingest_show('musicbrainz.redirects', 'musicbrainz.recordings');
