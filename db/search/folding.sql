-- What the indexes hold. These give the same under any locale, and take any text.

-- Small letters without accents, with a hyphen for each run of punctuation.
CREATE FUNCTION musicbrainz.search_fold(given text) RETURNS text
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    folded text COLLATE "C" := left(given, 20000);
BEGIN
    IF octet_length(folded) = length(folded) THEN
        RETURN regexp_replace(lower(folded), '[^a-z0-9 ]+', '-', 'g');
    END IF;
    folded := regexp_replace(
        normalize(folded, NFKD), E'[\u0300-\u036f\u0591-\u05bd\u05c1-\u05c7\u064b-\u065f\u0670]+', '', 'g'
    );
    folded := translate(lower(folded COLLATE :unicode_collation), 'øđðłħıŧς', 'oddlhitσ');
    folded := replace(replace(replace(replace(folded, 'æ', 'ae'), 'œ', 'oe'), 'ß', 'ss'), 'þ', 'th');
    RETURN regexp_replace(
        folded,
        E'[\u0001-\u001f!-/:-@[-`{-\u00bf×÷\u02b0-\u02ff\u05be\u05f3\u05f4\u060c\u061b\u061f\u0964\u0965'
        '\u2000-\u2bff\u2e00-\u2e7f\u3000-\u3004\u3008-\u3020\u3030\u303d\u30a0\u30fb\ufe00-\ufe6f\ufeff'
        '\U0001f000-\U0001faff]+',
        '-',
        'g'
    );
END $$;

-- The same for all spellings of a name. "And" is left out, since & and + are.
CREATE FUNCTION musicbrainz.search_key(given text) RETURNS text
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    words text := replace(musicbrainz.search_fold(left(given, 1000)), '-', ' ');
    letters text := replace(replace(words, ' and ', ''), ' ', '');
BEGIN
    IF letters = '' THEN
        letters := replace(normalize(left(given, 1000), NFKD), ' ', '');  -- a name such as !!!
    END IF;
    RETURN left(letters, 200);
END $$;

CREATE FUNCTION musicbrainz.search_alias_names(aliases jsonb) RETURNS jsonb IMMUTABLE PARALLEL SAFE
RETURN jsonb_path_query_array(aliases, '$[*].name ? (@.type() == "string")');

CREATE FUNCTION musicbrainz.search_alias_keys(aliases jsonb) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
BEGIN
    RETURN ARRAY(
        SELECT musicbrainz.search_key(alias)
        FROM jsonb_array_elements_text(musicbrainz.search_alias_names(aliases)) AS alias
    );
END $$;

-- AC/DC gives ac, dc and acdc. Each word's first three and five letters are there too, because a GIN index
-- can match a prefix only by reading every row that has it.
CREATE FUNCTION musicbrainz.search_words(name text, credit text, aliases jsonb) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE AS $$
DECLARE
    folded text := musicbrainz.search_fold(
        name || coalesce(' ' || credit, '')
        || CASE WHEN aliases <> '[]' THEN ' ' || musicbrainz.search_alias_names(aliases)::text ELSE '' END
    );
    words text[];
BEGIN
    IF strpos(folded, '-') > 0 THEN
        folded := replace(folded, '-', ' ') || ' ' || replace(folded, '-', '');
    END IF;
    words := array_remove(string_to_array(folded, ' '), '');
    RETURN (words::varchar(40)[] || words::varchar(5)[] || words::varchar(3)[])::text[];
END $$;

-- A title without what players and shops add to it, such as "(Remastered 2011)", "- Live" or "feat. B".
CREATE FUNCTION musicbrainz.search_bare_title(title text) RETURNS text
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
    additions CONSTANT text :=
        '[[:<:]](feat|ft|featuring|remaster|remastered|live|version|edit|mono|stereo|bonus|explicit|clean|deluxe'
        '|edition|anniversary|official|audio|video|lyrics|soundtrack|(original|album|single|[0-9]{4}) mix)[[:>:]]';
    rest CONSTANT text := '([^][()]|[[(][^][()]*[])])*';
    bare text COLLATE "C" := left(title, 1000);
BEGIN
    IF bare !~* '[[(]| [-–—] | f(ea)?t' THEN
        RETURN title;
    END IF;
    bare := regexp_replace(bare, '(?<=.)[[(](with |from |[^][()]*' || additions || ')' || rest || '[])]', '', 'gi');
    bare := regexp_replace(bare, ' [-–—] (from |((?! [-–—] ).)*' || additions || ').*', '', 'i');
    RETURN regexp_replace(bare, ' (feat|ft|featuring)[. ].*', '', 'i');
END $$;
