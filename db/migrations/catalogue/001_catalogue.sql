-- What only dump files can fill. The new columns have no default, so no table is rewritten.
-- `catalogue_digest` is a hash of all that an entity's line gives beyond its message; NULL before its first line.

ALTER TABLE musicbrainz.artists
    ADD country text, ADD genres text[], ADD isnis text[], ADD ipis text[], ADD catalogue_digest bigint;
ALTER TABLE musicbrainz.labels
    ADD country text, ADD genres text[], ADD isnis text[], ADD ipis text[], ADD aliases jsonb,
    ADD catalogue_digest bigint;
ALTER TABLE musicbrainz.release_groups
    ADD artist_credit text, ADD artist_mbids uuid[], ADD genres text[], ADD catalogue_digest bigint;
ALTER TABLE musicbrainz.releases
    ADD artist_credit text, ADD artist_mbids uuid[], ADD genres text[], ADD disambiguation text, ADD date text,
    ADD country text, ADD packaging text, ADD language text, ADD script text, ADD asin text,
    ADD has_front_cover boolean, ADD catalogue_digest bigint;

CREATE TABLE musicbrainz.media (
    release_mbid uuid NOT NULL,
    position integer,
    name text,
    format text,
    track_count integer
);

-- A track carries its recording, so the two can never disagree. The view `recordings` presents it.
CREATE TABLE musicbrainz.tracks (
    mbid uuid,
    release_mbid uuid NOT NULL,
    recording_mbid uuid,
    medium_position integer,
    position integer,
    length_ms integer,
    recording_length_ms integer,
    is_data boolean,
    recording_video boolean,
    number text,
    name text,
    artist_credit text,
    artist_mbids uuid[],
    recording_name text,  -- this and the next two are NULL where they are the track's
    recording_artist_credit text,
    recording_artist_mbids uuid[],
    recording_disambiguation text,
    recording_isrcs text[],  -- NULL for none
    recording_first_release_date text
);

CREATE TABLE musicbrainz.release_labels (
    release_mbid uuid NOT NULL,
    label_mbid uuid,
    catalog_number text
);

CREATE TABLE musicbrainz.release_events (
    release_mbid uuid NOT NULL,
    date text,
    country text
);

CREATE TABLE musicbrainz.series_items (
    series_mbid uuid NOT NULL,
    entity_type text,
    mbid uuid,
    position integer,
    number text
);

CREATE TABLE musicbrainz.recording_lines (
    mbid uuid PRIMARY KEY,
    name text NOT NULL,
    disambiguation text,
    length_ms integer,
    video boolean,
    artist_credit text,
    artist_mbids uuid[],
    isrcs text[],
    first_release_date text
);

CREATE TABLE musicbrainz.works (
    mbid uuid PRIMARY KEY,
    name text NOT NULL,
    disambiguation text,
    type text,
    aliases jsonb,
    iswcs text[],
    languages text[]
);

CREATE TABLE musicbrainz.areas (
    mbid uuid PRIMARY KEY,
    name text NOT NULL,
    disambiguation text,
    type text,
    aliases jsonb,
    iso_codes text[],
    begin_date text,
    end_date text,
    ended boolean
);

CREATE TABLE musicbrainz.places (
    mbid uuid PRIMARY KEY,
    name text NOT NULL,
    disambiguation text,
    type text,
    aliases jsonb,
    address text,
    area_mbid uuid,
    latitude double precision,
    longitude double precision,
    begin_date text,
    end_date text,
    ended boolean
);

CREATE TABLE musicbrainz.events (
    mbid uuid PRIMARY KEY,
    name text NOT NULL,
    disambiguation text,
    type text,
    aliases jsonb,
    time text,
    cancelled boolean,
    setlist text,
    begin_date text,
    end_date text,
    ended boolean
);

CREATE TABLE musicbrainz.series (
    mbid uuid PRIMARY KEY,
    name text NOT NULL,
    disambiguation text,
    type text,
    aliases jsonb
);

CREATE TABLE musicbrainz.instruments (
    mbid uuid PRIMARY KEY,
    name text NOT NULL,
    disambiguation text,
    type text,
    aliases jsonb,
    description text
);

-- Lets the roles that write the imports' ledger write this table too.
CREATE PROCEDURE musicbrainz.ingest_grant(own_table regclass) LANGUAGE plpgsql AS $$
DECLARE
    writer text;
BEGIN
    FOR writer IN
        SELECT DISTINCT grantee::regrole::text FROM pg_class, aclexplode(relacl)
        WHERE oid = 'musicbrainz.ingest_imports'::regclass AND privilege_type = 'INSERT' AND grantee <> 0
    LOOP
        EXECUTE format('GRANT SELECT, INSERT, UPDATE, DELETE ON %s TO %s', own_table, writer);
    END LOOP;
END $$;

-- Gives an entity table the columns and the trigger that every one has.
CREATE PROCEDURE musicbrainz.ingest_equip(entity_table regclass) LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format(
        'ALTER TABLE %s ADD data jsonb, ADD created_at timestamptz DEFAULT now(),'
        ' ADD updated_at timestamptz DEFAULT now(), ADD digest bigint, ADD content_digest bigint,'
        ' ADD catalogue_digest bigint, ADD mapping smallint',
        entity_table
    );
    EXECUTE format('ALTER TABLE %s ALTER data SET STATISTICS 0', entity_table);
    BEGIN
        EXECUTE format('ALTER TABLE %s ALTER data SET COMPRESSION lz4', entity_table);
    EXCEPTION WHEN feature_not_supported THEN
        NULL;  -- a server built without lz4 is only slower
    END;
    EXECUTE format(
        $trigger$
        CREATE TRIGGER ingest_distrust_row BEFORE UPDATE ON %s FOR EACH ROW
        WHEN (current_setting('brainztableinator.is_writing', true) IS DISTINCT FROM 'on')
        EXECUTE FUNCTION musicbrainz.ingest_distrust_row()
        $trigger$,
        entity_table
    );
    CALL musicbrainz.ingest_grant(entity_table);
END $$;

CALL musicbrainz.ingest_equip('musicbrainz.recording_lines');
CALL musicbrainz.ingest_equip('musicbrainz.works');
CALL musicbrainz.ingest_equip('musicbrainz.areas');
CALL musicbrainz.ingest_equip('musicbrainz.places');
CALL musicbrainz.ingest_equip('musicbrainz.events');
CALL musicbrainz.ingest_equip('musicbrainz.series');
CALL musicbrainz.ingest_equip('musicbrainz.instruments');
CALL musicbrainz.ingest_grant('musicbrainz.media');
CALL musicbrainz.ingest_grant('musicbrainz.tracks');
CALL musicbrainz.ingest_grant('musicbrainz.release_labels');
CALL musicbrainz.ingest_grant('musicbrainz.release_events');
CALL musicbrainz.ingest_grant('musicbrainz.series_items');
CALL musicbrainz.ingest_grant('musicbrainz.ingest_catalogue_migrations');

-- One row a recording: its own line if it has one, or else its first track's copy. A condition on any column
-- reaches the indexes of both tables.
CREATE VIEW musicbrainz.recordings AS
SELECT mbid, name, disambiguation, length_ms, video, artist_credit, artist_mbids, isrcs, first_release_date
FROM musicbrainz.recording_lines
UNION ALL
SELECT
    recording_mbid,
    coalesce(recording_name, name),
    recording_disambiguation,
    recording_length_ms,
    recording_video,
    coalesce(recording_artist_credit, artist_credit),
    coalesce(recording_artist_mbids, artist_mbids),
    coalesce(recording_isrcs, '{}'),
    recording_first_release_date
FROM musicbrainz.tracks AS track
WHERE recording_mbid IS NOT NULL
    AND NOT EXISTS (SELECT FROM musicbrainz.recording_lines WHERE mbid = track.recording_mbid)
    AND NOT EXISTS (
        SELECT FROM musicbrainz.tracks WHERE recording_mbid = track.recording_mbid AND ctid < track.ctid
    );
