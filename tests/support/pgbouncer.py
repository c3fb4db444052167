"""A PgBouncer on loopback, in front of a site's database."""

import os
import signal
from contextlib import contextmanager

from procs.local.daemon import Daemon, accepts_connections, free_port
from tests.support.needs import program

PGBOUNCER = """
[databases]
* = host=127.0.0.1 port={server_port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {folder}/users.txt
pool_mode = {mode}
default_pool_size = {pool}
"""


@contextmanager
def pgbouncer(site, server_port, mode, pool):
    """Yields its port."""
    port, login = free_port(), site.settings
    site.folder.chmod(0o755)
    (site.folder / "users.txt").write_text(f'"{login.postgres_username}" "{login.postgres_password}"')
    configuration = PGBOUNCER.format(
        server_port=server_port, port=port, folder=site.folder, mode=mode, pool=pool
    )
    (site.folder / "pgbouncer.ini").write_text(configuration)
    bouncer = Daemon("PgBouncer", site.folder / "pgbouncer.log", signal.SIGKILL)
    user = {"user": "nobody"} if os.geteuid() == 0 else {}
    bouncer.launch([program("pgbouncer"), site.folder / "pgbouncer.ini"], {}, **user)
    try:
        bouncer.wait_until(lambda: accepts_connections(port))
        yield port
    finally:
        bouncer.stop()
