"""A private authority, a server certificate for 127.0.0.1 from it, and an authority that is wrong."""

import os
import shutil
import subprocess


def make_certificates(openssl, folder):
    def make(name, *options):
        new_key = f"-newkey rsa:2048 -nodes -keyout {name}.key -out {name}.pem -subj /CN={name}".split()
        subprocess.run(
            [openssl, "req", "-x509", *new_key, *options], cwd=folder, check=True, capture_output=True
        )

    for authority in ("ca", "wrong"):
        make(authority, "-addext", "keyUsage=critical,keyCertSign")
    leaf = ("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE")
    make("server", "-CA", "ca.pem", "-CAkey", "ca.key", *leaf)
    if os.geteuid() == 0:
        shutil.chown(folder / "server.key", "nobody")
