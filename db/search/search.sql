-- `search` gathers a bounded number of hits in stages, the best kind first, and then weighs them by their
-- releases, which adds up to 0.1 to a score.
--
-- No stage has an ORDER BY, for which the planner might fold every name again. Without bitmap scans a B-tree gives
-- its rows in order anyway, and stops at the LIMIT.

CREATE TYPE musicbrainz.search_hit AS (
    entity_type text, mbid uuid, name text, artist_credit text, disambiguation text, score double precision
);

-- All types as one table. The planner looks through this, and so finds the indexes.
CREATE FUNCTION musicbrainz.search_entities() RETURNS TABLE (
    entity_type text, mbid uuid, name text, artist_credit text, disambiguation text, aliases jsonb,
    first_artist text, name_key text, credit_key text, obscurity integer, words text[]
) LANGUAGE sql STABLE AS $$
    :entities
$$;

CREATE FUNCTION musicbrainz.search_releases(kind text, entity uuid) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    CASE kind
    WHEN 'recording' THEN
        RETURN count(*) FROM (SELECT FROM musicbrainz.tracks WHERE recording_mbid = entity LIMIT 500) AS some_of;
    WHEN 'release-group' THEN
        RETURN count(*) FROM musicbrainz.releases WHERE release_group_mbid = entity;
    WHEN 'artist' THEN
        RETURN count(*) FROM (SELECT FROM musicbrainz.releases WHERE artist_mbids @> ARRAY[entity] LIMIT 500) AS some_of;
    WHEN 'label' THEN
        RETURN count(*) FROM (SELECT FROM musicbrainz.release_labels WHERE label_mbid = entity LIMIT 500) AS some_of;
    ELSE
        RETURN (kind = 'release')::integer;
    END CASE;
END $$;

-- The MBIDs that an identifier stands for.
CREATE FUNCTION musicbrainz.search_identified(typed text) RETURNS SETOF uuid LANGUAGE plpgsql STABLE AS $$
DECLARE
    address text COLLATE "C" := regexp_replace(typed, '^https?://', '', 'i');
    path text COLLATE "C" := rtrim(substring(address FROM '^[^?#]*'), '/');
    code text COLLATE "C" := regexp_replace(path, '^([a-z]+[.])?musicbrainz[.]org/[a-z-]+/([^/]+).*', E'\\2', 'i');
    plain text COLLATE "C" := upper(translate(code, ' -.{}', ''));
    discogs text[] := regexp_match(
        lower(path), '^(?:www[.])?discogs[.]com/(?:[^/]+/)*(artist|label|master|release)/([0-9]{1,18})(?![0-9])'
    );
BEGIN
    IF plain ~ '^[0-9A-F]{32}$' THEN
        -- The tables may be older than the redirects.
        RETURN QUERY
            SELECT unnest(given || ARRAY(SELECT recording_mbid FROM musicbrainz.tracks WHERE mbid = given))
            FROM unnest(ARRAY[musicbrainz.resolve(plain::uuid), plain::uuid]) AS given;
    ELSIF plain ~ '^[A-Z]{2}[A-Z0-9]{3}[0-9]{7}$' THEN
        RETURN QUERY SELECT mbid FROM musicbrainz.recordings WHERE isrcs @> ARRAY[plain COLLATE "default"];
    ELSIF plain ~ '^T[0-9]{10}$' THEN
        code := regexp_replace(plain, 'T(...)(...)(...)(.)', E'T-\\1.\\2.\\3-\\4');
        RETURN QUERY SELECT mbid FROM musicbrainz.works WHERE iswcs && (ARRAY[code, address] COLLATE "default");
    ELSIF plain ~ '^[0-9]{8,18}$' THEN
        -- A UPC is an EAN without its first zero.
        RETURN QUERY SELECT mbid FROM musicbrainz.releases WHERE barcode <> ''
            AND barcode = ANY (ARRAY[plain, '0' || plain, substring(plain FROM '^0(.*)')] COLLATE "default");
    ELSIF code ~ '^[A-Za-z0-9._]{27}-$' THEN
        RETURN QUERY SELECT release_mbid FROM musicbrainz.media WHERE disc_ids @> ARRAY[code COLLATE "default"];
    END IF;
    IF discogs IS NOT NULL THEN
        RETURN QUERY
            SELECT mbid FROM musicbrainz.artists WHERE discogs[1] = 'artist' AND discogs_artist_id = discogs[2]::bigint
            UNION ALL
            SELECT mbid FROM musicbrainz.labels WHERE discogs[1] = 'label' AND discogs_label_id = discogs[2]::bigint
            UNION ALL
            SELECT mbid FROM musicbrainz.release_groups
            WHERE discogs[1] = 'master' AND discogs_master_id = discogs[2]::bigint
            UNION ALL
            SELECT mbid FROM musicbrainz.releases
            WHERE discogs[1] = 'release' AND discogs_release_id = discogs[2]::bigint;
    END IF;
    IF address ~ '^[^ ]+[.:][^ ]' THEN
        RETURN QUERY SELECT mbid FROM musicbrainz.external_links WHERE url = ANY (ARRAY(
            SELECT DISTINCT (scheme || rest) COLLATE "default"
            FROM unnest('{"",http://,https://,http://www.,https://www.}'::text[]) AS scheme,
                unnest(ARRAY[address, path, path || '/']) AS rest
        ));
    END IF;
END $$;

-- The words of a query. An apostrophe is within a word.
CREATE FUNCTION musicbrainz.search_typed_words(typed text) RETURNS text[] IMMUTABLE
RETURN (array_remove(
    string_to_array(replace(musicbrainz.search_fold(translate(typed, '''’‘`´ʼ', '')), '-', ' '), ' '), ''
))[:40];

-- Each way to read some words as an artist and a title, in either order.
CREATE FUNCTION musicbrainz.search_readings(words text[]) RETURNS TABLE (artist text, title text)
LANGUAGE sql IMMUTABLE AS $$
    SELECT reading.* FROM generate_series(1, cardinality(words) - 1) AS cut,
        array_to_string(words[:cut], ' ') AS head, array_to_string(words[cut + 1:], ' ') AS tail,
        LATERAL (VALUES (head, tail), (tail, head)) AS reading
$$;

-- Those whose name is the query, by itself or with its credit.
CREATE FUNCTION musicbrainz.search_exact(typed text, kinds text[], wanted integer)
RETURNS SETOF musicbrainz.search_hit LANGUAGE plpgsql STABLE SET enable_bitmapscan = off AS $$
DECLARE
    key text COLLATE "C" := musicbrainz.search_key(typed);
BEGIN
    RETURN QUERY
        SELECT found.*, spelling.score
        FROM (VALUES (key, 0.9::float8), ('the' || key, 0.87)) AS spelling (name_key, score), unnest(kinds) AS kind,
            LATERAL (
                SELECT entity.* FROM (VALUES (0, 0), (1, 2)) AS band (low, high), LATERAL (
                    SELECT entity_type, mbid, name, artist_credit, disambiguation FROM musicbrainz.search_entities()
                    WHERE entity_type = kind AND name_key = spelling.name_key AND obscurity BETWEEN low AND high
                    OFFSET 0
                ) AS entity
                LIMIT greatest(wanted, CASE WHEN kind IN ('artist', 'label', 'release-group', 'recording') THEN 200 END)
            ) AS found;
    RETURN QUERY
        SELECT found.*, 0.9::float8
        FROM musicbrainz.search_readings(musicbrainz.search_typed_words(typed)) AS reading,
            musicbrainz.search_key(reading.title) AS title_key, musicbrainz.search_key(reading.artist) AS artist_key,
            unnest(ARRAY[artist_key, 'the' || artist_key]) AS spelling, unnest(kinds) AS kind,
            LATERAL (
                SELECT entity_type, mbid, name, artist_credit, disambiguation FROM musicbrainz.search_entities()
                WHERE entity_type = kind AND entity_type IN ('release-group', 'release', 'recording')
                    AND name_key = title_key COLLATE "C" AND credit_key = spelling COLLATE "C"
                LIMIT greatest(wanted, 300)
            ) AS found
        WHERE kind IN ('release-group', 'release', 'recording');
END $$;

-- Those that have it as an alias.
CREATE FUNCTION musicbrainz.search_aliased(typed text, kinds text[], wanted integer)
RETURNS SETOF musicbrainz.search_hit LANGUAGE plpgsql STABLE AS $$
DECLARE
    key text COLLATE "C" := musicbrainz.search_key(typed);
BEGIN
    RETURN QUERY
        SELECT found.*, 0.87::float8 FROM unnest(kinds) AS kind, LATERAL (
            SELECT entity_type, mbid, name, artist_credit, disambiguation FROM musicbrainz.search_entities()
            WHERE entity_type = kind AND aliases <> '[]'
                AND musicbrainz.search_alias_keys(aliases) COLLATE "C" @> ARRAY[key]
            LIMIT greatest(wanted, 30)
        ) AS found;
END $$;

-- Those whose name begins with the query.
CREATE FUNCTION musicbrainz.search_begun(typed text, kinds text[], wanted integer)
RETURNS SETOF musicbrainz.search_hit LANGUAGE plpgsql STABLE SET enable_bitmapscan = off AS $$
DECLARE
    key text COLLATE "C" := musicbrainz.search_key(typed);
BEGIN
    RETURN QUERY
        SELECT found.*, 0.5 + 0.2 * least(length(typed)::float8 / length(found.name), 1)
        FROM unnest(kinds) AS kind, LATERAL (
            SELECT entity_type, mbid, name, artist_credit, disambiguation FROM musicbrainz.search_entities()
            WHERE entity_type = kind AND name_key > key AND name_key < key || chr(1114111)
            LIMIT greatest(wanted, CASE WHEN kind = 'artist' THEN 100 ELSE 30 END)
        ) AS found;
END $$;

-- Those that have all these words, and one that begins with `unfinished`, unless that is NULL.
CREATE FUNCTION musicbrainz.search_worded(whole text[], unfinished text, kinds text[], wanted integer)
RETURNS SETOF musicbrainz.search_hit LANGUAGE plpgsql STABLE AS $$
DECLARE
    stem text := CASE WHEN length(unfinished) >= 3 THEN left(unfinished, 3 + 2 * (length(unfinished) >= 5)::int) END;
    keys text[] COLLATE "C" := ARRAY(
        SELECT left(word, 40) FROM unnest(whole) AS word WHERE word <> 'and' UNION SELECT stem WHERE stem IS NOT NULL
    );
BEGIN
    RETURN QUERY
        SELECT found.*, 0.4 + 0.2 * (  -- the share of its name that has been typed
            SELECT least(coalesce(sum(length(word)::float8 / length(letters)), 0), 1)
            FROM musicbrainz.search_key(found.name) AS letters, unnest(whole || unfinished) AS word
            WHERE strpos(letters, word) > 0
        )
        FROM unnest(kinds) AS kind, LATERAL (
            SELECT entity_type, mbid, name, artist_credit, disambiguation FROM (
                SELECT entity_type, mbid, name, artist_credit, disambiguation, aliases
                FROM musicbrainz.search_entities() WHERE entity_type = kind AND words @> keys
                LIMIT greatest(wanted, 300)
            ) AS candidate
            WHERE unfinished IS NOT DISTINCT FROM stem OR strpos(
                ' ' || array_to_string(musicbrainz.search_words(name, artist_credit, aliases), ' '),
                ' ' || left(unfinished, 40)
            ) > 0
            LIMIT greatest(wanted, CASE WHEN kind = 'artist' THEN 100 ELSE 30 END)
        ) AS found
        WHERE keys <> '{}';
END $$;

-- What was meant, if there is a slip where `tail` begins: a letter too many, too few, wrong, or swapped.
-- Asking an index for each such spelling is quicker than trigrams, and needs no extension.
CREATE FUNCTION musicbrainz.search_mended(head text, tail text) RETURNS SETOF text LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    typed text COLLATE "C" := head || tail;
    letters text := 'abcdefghijklmnopqrstuvwxyz'
        || CASE WHEN typed ~ '[0-9]' THEN '0123456789' ELSE '' END
        || CASE WHEN typed ~ '[а-я]' THEN 'абвгдежзиклмнопрстуфхцчшщъыьэюяіє' ELSE '' END
        || CASE WHEN typed ~ '[α-ω]' THEN 'αβγδεζηθικλμνξοπρστυφχψω' ELSE '' END;
BEGIN
    RETURN NEXT head || substr(tail, 2);
    RETURN NEXT head || reverse(left(tail, 2)) || substr(tail, 3);
    RETURN QUERY SELECT unnest(ARRAY[head || letter || substr(tail, 2), head || letter || tail])
        FROM string_to_table(letters, NULL) AS letter;
END $$;

-- The artists whose name is one slip away.
CREATE FUNCTION musicbrainz.search_misspelt(typed text) RETURNS SETOF musicbrainz.search_hit
LANGUAGE plpgsql STABLE SET enable_bitmapscan = off AS $$
DECLARE
    key text COLLATE "C" := musicbrainz.search_key(typed);
    spellings text[] COLLATE "C" := ARRAY(
        SELECT musicbrainz.search_mended(article || left(key, at), substr(key, at + 1))
        FROM generate_series(0, length(key)) AS at, unnest('{"",the}'::text[]) AS article
        -- What comes before the slip is right, so some name begins with it.
        WHERE length(key) BETWEEN 3 AND 50 AND EXISTS (
            SELECT FROM musicbrainz.search_entities() WHERE entity_type = 'artist'
                AND name_key BETWEEN article || left(key, at) AND article || left(key, at) || chr(1114111)
            OFFSET 0
        )
    );
BEGIN
    RETURN QUERY
        SELECT entity_type, mbid, name, artist_credit, disambiguation, 0.65::float8
        FROM musicbrainz.search_entities()
        WHERE entity_type = 'artist' AND name_key = ANY (array_remove(spellings, key))
        LIMIT 100;
END $$;

-- Those that have a word which is one slip away, such as a surname.
CREATE FUNCTION musicbrainz.search_misspelt_word(word text) RETURNS SETOF musicbrainz.search_hit
LANGUAGE plpgsql STABLE AS $$
DECLARE
    spellings text[] COLLATE "C" := ARRAY(
        SELECT spelling
        FROM generate_series(0, length(word)) AS at, musicbrainz.search_mended(left(word, at), substr(word, at + 1)) AS spelling
        WHERE length(word) BETWEEN 5 AND 15 AND length(spelling) >= 5
    );
BEGIN
    RETURN QUERY
        SELECT entity_type, mbid, name, artist_credit, disambiguation, 0.4::float8
        FROM musicbrainz.search_entities() WHERE entity_type = 'artist' AND words && spellings LIMIT 100;
END $$;

CREATE FUNCTION musicbrainz.search_is_enough(hits musicbrainz.search_hit[], wanted integer) RETURNS boolean
IMMUTABLE RETURN (SELECT count(DISTINCT mbid) >= wanted FROM unnest(hits));

CREATE FUNCTION musicbrainz.search_text(typed text, kinds text[], wanted integer) RETURNS musicbrainz.search_hit[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    words text[] := musicbrainz.search_typed_words(typed);
    last_word text := words[cardinality(words)];
    hits musicbrainz.search_hit[] := ARRAY(SELECT musicbrainz.search_exact(typed, kinds, wanted));
BEGIN
    hits := hits || ARRAY(SELECT musicbrainz.search_aliased(typed, kinds, wanted));
    IF musicbrainz.search_is_enough(hits, wanted) THEN
        RETURN hits;
    END IF;
    hits := hits || ARRAY(SELECT musicbrainz.search_begun(typed, kinds, wanted));
    hits := hits || ARRAY(SELECT musicbrainz.search_worded(words, NULL, kinds, wanted));
    IF last_word IS NOT NULL AND NOT musicbrainz.search_is_enough(hits, wanted) THEN
        last_word := CASE WHEN NOT starts_with('and', last_word) OR cardinality(words) = 1 THEN last_word END;
        hits := hits || ARRAY(SELECT musicbrainz.search_worded(trim_array(words, 1), last_word, kinds, wanted));
    END IF;
    RETURN hits;
END $$;

CREATE FUNCTION musicbrainz.search(query text, entity_types text[] DEFAULT NULL, max_results integer DEFAULT 10)
RETURNS TABLE (entity_type text, mbid uuid, name text, artist_credit text, disambiguation text, score real)
LANGUAGE plpgsql STABLE ROWS 10 :planning SET enable_bitmapscan = on SET work_mem = '32MB' AS $$
#variable_conflict use_column
DECLARE
    all_kinds CONSTANT text[] := :kinds;
    kinds text[] := coalesce(entity_types, all_kinds);
    wanted integer := coalesce(max_results, 10);
    typed text := btrim(left(query COLLATE "default", 2000), E' \t\r\n\u00a0');
    words text[] := musicbrainz.search_typed_words(typed);
    corrected text;
    hits musicbrainz.search_hit[];
BEGIN
    IF NOT kinds <@ all_kinds THEN
        RAISE invalid_parameter_value USING MESSAGE = 'entity_types may hold only ' || array_to_string(all_kinds, ', ');
    END IF;
    IF wanted < 1 OR coalesce(musicbrainz.search_key(typed), '') = '' THEN
        RETURN;
    END IF;

    hits := ARRAY(
        SELECT (entity_type, mbid, name, artist_credit, disambiguation, 1)::musicbrainz.search_hit
        FROM (SELECT DISTINCT musicbrainz.search_identified(typed) AS identified LIMIT greatest(wanted, 300)) AS found
        JOIN musicbrainz.search_entities() ON mbid = identified WHERE entity_type = ANY (kinds)
    );
    IF hits = '{}' THEN
        hits := musicbrainz.search_text(typed, kinds, wanted);
        IF 'artist' = ANY (kinds) AND (SELECT count(*) < wanted FROM unnest(hits) WHERE score > 0.8) THEN
            hits := hits || ARRAY(SELECT musicbrainz.search_misspelt(typed));
        END IF;
    END IF;
    IF hits = '{}' AND cardinality(words) = 1 AND 'artist' = ANY (kinds) THEN
        hits := ARRAY(SELECT musicbrainz.search_misspelt_word(words[1]));
    ELSIF hits = '{}' AND cardinality(words) <= 12 THEN
        FOR corrected IN
            SELECT artist.name || ' ' || title
            FROM musicbrainz.search_readings(words) AS reading, musicbrainz.search_misspelt(reading.artist) AS artist
            GROUP BY artist.name, title
            ORDER BY length(title), max(musicbrainz.search_releases('artist', artist.mbid)) DESC LIMIT 5
        LOOP
            hits := ARRAY(
                SELECT (entity_type, mbid, name, artist_credit, disambiguation, score * 0.7)::musicbrainz.search_hit
                FROM unnest(musicbrainz.search_text(corrected, kinds, wanted))
            );
            EXIT WHEN hits <> '{}';
        END LOOP;
    END IF;

    RETURN QUERY
        WITH hit AS (SELECT DISTINCT ON (mbid, entity_type) * FROM unnest(hits) ORDER BY mbid, entity_type, score DESC)
        SELECT entity_type, mbid, name, artist_credit, disambiguation,
            least(score + 0.1 * releases / (releases + 20.0), 1)::real AS weighed
        FROM hit, LATERAL (SELECT musicbrainz.search_releases(entity_type, mbid) AS releases OFFSET 0) AS counted
        WHERE score + 0.1 > coalesce((SELECT score FROM hit ORDER BY score DESC OFFSET wanted - 1 LIMIT 1), 0)
        ORDER BY weighed DESC, releases DESC, array_position(all_kinds, entity_type), mbid
        LIMIT wanted;
END $$;
COMMENT ON FUNCTION musicbrainz.search IS 'The entities that a name, some words or an identifier stand for, best first.';
