"""The environment that the private servers are used in."""

import os
import re

# Whatever points at other servers, or would leave a queue unread.
_FOREIGN = re.compile(r"PG.*|RABBITMQ_.*|DATA_TYPES|POSTGRES_(HOST|PORT|USERNAME|PASSWORD|TLS|CA)(_FILE)?")


def forget_other_servers() -> None:
    for name in list(filter(_FOREIGN.fullmatch, os.environ)):
        del os.environ[name]
    os.environ["STARTUP_DELAY"] = "0"
