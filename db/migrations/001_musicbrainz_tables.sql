-- The six tables that readers use. Tables that exist already are adopted with their rows.

CREATE TABLE IF NOT EXISTS musicbrainz.artists (
    mbid uuid PRIMARY KEY,
    name text NOT NULL,
    sort_name text,
    type text,
    gender text,
    begin_date text,
    end_date text,
    ended boolean DEFAULT false,
    area text,
    begin_area text,
    end_area text,
    disambiguation text,
    discogs_artist_id bigint,
    aliases jsonb,
    tags jsonb,
    data jsonb,
    created_at timestamptz DEFAULT now(),
    updated_at timestamptz DEFAULT now()
);

CREATE TABLE IF NOT EXISTS musicbrainz.labels (
    mbid uuid PRIMARY KEY,
    name text NOT NULL,
    type text,
    label_code integer,
    begin_date text,
    end_date text,
    ended boolean DEFAULT false,
    area text,
    disambiguation text,
    discogs_label_id bigint,
    data jsonb,
    created_at timestamptz DEFAULT now(),
    updated_at timestamptz DEFAULT now()
);

CREATE TABLE IF NOT EXISTS musicbrainz.release_groups (
    mbid uuid PRIMARY KEY,
    name text NOT NULL,
    type text,
    secondary_types jsonb,
    first_release_date text,
    disambiguation text,
    discogs_master_id bigint,
    data jsonb,
    created_at timestamptz DEFAULT now(),
    updated_at timestamptz DEFAULT now()
);

CREATE TABLE IF NOT EXISTS musicbrainz.releases (
    mbid uuid PRIMARY KEY,
    name text NOT NULL,
    barcode text,
    status text,
    release_group_mbid uuid,
    discogs_release_id bigint,
    data jsonb,
    created_at timestamptz DEFAULT now(),
    updated_at timestamptz DEFAULT now()
);

CREATE TABLE IF NOT EXISTS musicbrainz.relationships (
    id bigint GENERATED ALWAYS AS IDENTITY (CACHE 100) PRIMARY KEY,
    source_mbid uuid NOT NULL,
    target_mbid uuid NOT NULL,
    source_entity_type text NOT NULL,
    target_entity_type text NOT NULL,
    relationship_type text NOT NULL,
    begin_date text,
    end_date text,
    ended boolean DEFAULT false,
    attributes jsonb,
    created_at timestamptz DEFAULT now()
);

CREATE TABLE IF NOT EXISTS musicbrainz.external_links (
    id bigint GENERATED ALWAYS AS IDENTITY (CACHE 100) PRIMARY KEY,
    mbid uuid NOT NULL,
    entity_type text NOT NULL,
    service_name text NOT NULL,
    url text NOT NULL,
    created_at timestamptz DEFAULT now(),
    UNIQUE (mbid, entity_type, service_name, url)
);

-- The original's early layout has INTEGER here. On BIGINT this rewrites nothing.
ALTER TABLE musicbrainz.artists ALTER discogs_artist_id TYPE bigint;
ALTER TABLE musicbrainz.labels ALTER discogs_label_id TYPE bigint;
ALTER TABLE musicbrainz.release_groups ALTER discogs_master_id TYPE bigint;
ALTER TABLE musicbrainz.releases ALTER discogs_release_id TYPE bigint;

DO $$
DECLARE
    narrow_key name;
BEGIN
    -- The early layout's key allows one row for two stints in one band.
    FOR narrow_key IN
        SELECT conname FROM pg_constraint
        WHERE conrelid = 'musicbrainz.relationships'::regclass AND contype = 'u'
            AND ARRAY(
                SELECT attname::text FROM pg_attribute
                WHERE attrelid = conrelid AND attnum = ANY (conkey) ORDER BY attname
            ) = '{relationship_type,source_entity_type,source_mbid,target_entity_type,target_mbid}'
    LOOP
        EXECUTE format('ALTER TABLE musicbrainz.relationships DROP CONSTRAINT %I', narrow_key);
    END LOOP;

    IF NOT EXISTS (
        SELECT FROM pg_constraint
        WHERE conrelid = 'musicbrainz.relationships'::regclass AND conname = 'relationships_natural_key'
    ) THEN
        ALTER TABLE musicbrainz.relationships ADD CONSTRAINT relationships_natural_key UNIQUE NULLS NOT DISTINCT (
            source_mbid, target_mbid, source_entity_type, target_entity_type, relationship_type,
            begin_date, end_date, attributes
        );
    END IF;
END $$;

-- The names are the original's, so that the pipeline's schema job finds them. Relationships by
-- source and links by MBID need no index of their own: the unique keys start with those columns.
CREATE INDEX IF NOT EXISTS idx_mb_artists_discogs_id
    ON musicbrainz.artists (discogs_artist_id) WHERE discogs_artist_id IS NOT NULL;
CREATE INDEX IF NOT EXISTS idx_mb_labels_discogs_id
    ON musicbrainz.labels (discogs_label_id) WHERE discogs_label_id IS NOT NULL;
CREATE INDEX IF NOT EXISTS idx_mb_release_groups_discogs_id
    ON musicbrainz.release_groups (discogs_master_id) WHERE discogs_master_id IS NOT NULL;
CREATE INDEX IF NOT EXISTS idx_mb_releases_discogs_id
    ON musicbrainz.releases (discogs_release_id) WHERE discogs_release_id IS NOT NULL;
CREATE INDEX IF NOT EXISTS idx_mb_artists_name ON musicbrainz.artists (name);
CREATE INDEX IF NOT EXISTS idx_mb_labels_name ON musicbrainz.labels (name);
CREATE INDEX IF NOT EXISTS idx_mb_rels_target ON musicbrainz.relationships (target_mbid);
CREATE INDEX IF NOT EXISTS idx_mb_releases_release_group ON musicbrainz.releases (release_group_mbid);
