-- A recording by an artist that is spelt in this one way. The title may differ by what players add.
CREATE FUNCTION musicbrainz.search_loose_match(artist_key text, title_key text, bare_key text)
RETURNS TABLE (mbid uuid, name text, artist_credit text, score numeric) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
    past_artist text := artist_key || chr(1114111);
BEGIN
    RETURN QUERY
        WITH by_artist AS NOT MATERIALIZED (
            SELECT * FROM musicbrainz.search_entities()
            WHERE entity_type = 'recording' AND credit_key >= artist_key AND credit_key < past_artist
        ), candidate AS (
            (SELECT mbid, name, artist_credit, first_artist, 0.97 AS score FROM by_artist WHERE name_key = title_key LIMIT 200)
            UNION ALL (
                SELECT mbid, name, artist_credit, first_artist, 0.9 FROM by_artist
                WHERE bare_key <> title_key AND name_key = bare_key LIMIT 200
            ) UNION ALL (
                SELECT mbid, name, artist_credit, first_artist, 0.85 FROM by_artist
                WHERE musicbrainz.search_bare_title(name) <> name
                    AND musicbrainz.search_key(musicbrainz.search_bare_title(name)) COLLATE "C" = bare_key
                LIMIT 200
            )
        )
        SELECT * FROM (
            SELECT mbid, name, artist_credit, score FROM candidate
            WHERE artist_key = musicbrainz.search_key(artist_credit) OR artist_key = musicbrainz.search_key(first_artist)
            LIMIT 5
        ) AS likely
        ORDER BY score DESC, musicbrainz.search_releases('recording', mbid) DESC, mbid LIMIT 1;
END $$;

-- Of an artist's recordings with one title, the index has the least obscure first, and five are weighed.
CREATE FUNCTION musicbrainz.match_recording(artist text, title text)
RETURNS TABLE (mbid uuid, name text, artist_credit text, score real)
LANGUAGE plpgsql STABLE STRICT ROWS 1 :planning SET enable_bitmapscan = off AS $$
#variable_conflict use_column
DECLARE
    artist_key text COLLATE "C" := musicbrainz.search_key(artist);
    title_key text COLLATE "C" := musicbrainz.search_key(title);
    joining CONSTANT text := '(?:[,;/]| (?:[&+×x]|and|with|vs[.]?) )';
    bare_key text COLLATE "C";
    without_guests text COLLATE "C";
    spellings text[] COLLATE "C";
BEGIN
    IF artist_key = '' OR title_key = '' THEN
        RETURN;
    END IF;
    RETURN QUERY
        SELECT mbid, name, artist_credit, 1::real FROM (
            SELECT mbid, name, artist_credit, obscurity FROM musicbrainz.search_entities()
            WHERE entity_type = 'recording' AND name_key = title_key AND credit_key = artist_key
            LIMIT 5
        ) AS likely
        ORDER BY (SELECT count(*) FROM musicbrainz.tracks WHERE recording_mbid = likely.mbid) DESC, obscurity, mbid
        LIMIT 1;
    IF FOUND THEN
        RETURN;
    END IF;

    bare_key := musicbrainz.search_key(musicbrainz.search_bare_title(title));
    without_guests := regexp_replace(left(artist, 1000) COLLATE "C", ' [[(]?(feat|ft|featuring)[. ].*', '', 'i');
    spellings := ARRAY[artist];
    IF artist COLLATE "C" ~* '[,;/&+×]| (feat|ft|featuring|and|with|vs|x)[. ]|[[(]f' THEN
        spellings := spellings || ARRAY[
            without_guests,
            regexp_replace(without_guests, ', the$', '', 'i'),
            -- Without the last artist, which keeps a name such as "Tyler, The Creator" whole, and then the first alone.
            regexp_replace(without_guests, '^(.*)' || joining || '.*', E'\\1', 'i'),
            regexp_replace(without_guests, joining || '.*', '', 'i')
        ];
    END IF;
    FOR place IN 1 .. cardinality(spellings) LOOP
        CONTINUE WHEN spellings[place] = ANY (spellings[:place - 1]);
        artist_key := musicbrainz.search_key(spellings[place]);
        FOREACH artist_key IN ARRAY ARRAY[
            artist_key, CASE WHEN artist_key ^@ 'the' THEN substr(artist_key, 4) ELSE 'the' || artist_key END
        ] LOOP
            RETURN QUERY
                SELECT mbid, name, artist_credit, (score - 0.02 * (place - 1))::real
                FROM musicbrainz.search_loose_match(artist_key, title_key, bare_key) WHERE artist_key <> '';
            IF FOUND THEN
                RETURN;
            END IF;
        END LOOP;
    END LOOP;
END $$;
COMMENT ON FUNCTION musicbrainz.match_recording IS 'The recording that a listen or a file is, or no row.';
