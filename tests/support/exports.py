"""MusicBrainz's PostgreSQL dump, as far as it tells of merged MBIDs."""

import bz2
import hashlib
import io
import tarfile
from datetime import datetime


def export(merges, timestamp="", **replaced):
    """`merges` has each table's new MBIDs by the old ones. A member that is replaced by None is left out."""
    tables = {"area_alias": b"1\tnot an MBID\n"}
    for table, new_by_old in merges.items():
        ids = {new: 1000 - 7 * at for at, new in enumerate(dict.fromkeys(new_by_old.values()))}
        tables[table] = "".join(f"{row_id}\t{new}\ta\\nb\t\\N\n" for new, row_id in ids.items()).encode()
        redirects = [f"{old}\t{ids[new]}\t2020-01-01 00:00:00+00\n" for old, new in new_by_old.items()]
        tables[f"{table}_gid_redirect"] = "".join(redirects).encode()
    members = {"TIMESTAMP": timestamp.encode(), "README": b"Read me"}
    members |= {
        f"mbdump/{name}": rows for name, rows in sorted((tables | replaced).items()) if rows is not None
    }
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return bz2.compress(packed.getvalue())


def write_export(folder, merges):
    """It becomes the latest."""
    folder.mkdir(parents=True, exist_ok=True)
    content = export(merges, f"{datetime.strptime(folder.name, '%Y%m%d-%H%M%S')}.5+00\n")
    (folder / "mbdump.tar.bz2").write_bytes(content)
    (folder / "SHA256SUMS").write_text(f"{hashlib.sha256(content).hexdigest()} *mbdump.tar.bz2\n")
    (folder.parent / "LATEST").write_text(folder.name)
    return folder / "mbdump.tar.bz2"
