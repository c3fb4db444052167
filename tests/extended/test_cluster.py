from contextlib import ExitStack, closing

import pytest

from procs.local.daemon import free_port, write_private
from procs.local.rabbitmq import RabbitMq
from tests.support import brokers
from tests.support.messages import TYPES
from tests.support.site import Site
from tests.support.waiting import eventually
from tests.support.workload import generate

pytestmark = pytest.mark.extended


@pytest.mark.parametrize("store", ["khepri", "mnesia"])
def test_the_queue_leader_killed_in_mid_import(programs, servers, tmp_path, store):
    with ExitStack() as stack:
        nodes = []
        for name in ("one", "two", "three"):
            (tmp_path / name / "rabbitmq").mkdir(parents=True)
            node = RabbitMq(
                programs, tmp_path / name, free_port(), servers.rabbitmq.password, servers.port_mapper
            )
            node.erlang_environment["RABBITMQ_NODENAME"] = f"{name}@localhost"
            if store == "mnesia":
                node.erlang_environment["RABBITMQ_FEATURE_FLAGS"] = "-khepri_db"
            write_private(node.home / ".erlang.cookie", "the-same-for-all-three")
            stack.callback(node.stop, patience=0)
            brokers.start(node)
            if nodes:
                brokers.rabbitmqctl(node, "join_cluster", "one@localhost")
            nodes.append(node)
        assert (
            brokers.rabbitmqctl(nodes[0], "eval", "rabbit_khepri:is_enabled().").strip()
            == str(store == "khepri").lower()
        )
        hosts = ",".join(f"127.0.0.1:{node.port}" for node in nodes)
        site = stack.enter_context(closing(Site(servers.environment | {"RABBITMQ_HOST": hosts})))

        def leaders():
            rows = brokers.rabbitmqctl(
                nodes[1], "list_queues", "--no-table-headers", "type", "leader"
            ).splitlines()
            return {row.split()[1] for row in rows if row.startswith("quorum")}

        site.command("migrate")
        site.slow_down_writes(0.1)
        site.declare()
        site.publish_dump(generate(10_000, seed=1))
        assert leaders() == {"one@localhost"}
        service = site.start(POSTGRES_BATCH_SIZE=50)
        assert eventually(service.handled) < 5000
        brokers.crash(nodes[0])

        for kind in TYPES:
            service.wait_until(kind, complete=True, shortfall=0, restarts=0, backlog=0, seconds=90)
        # The classic dead-letter queues were on that node, and are away until it returns.
        site.publish("labels", [b"bad"])
        eventually(lambda: site.count("ingest_held") == 1)
        service.wait_until("labels", healthy=False)
        assert not site.differences()
        assert service.progress()["totals"]["dead_lettered"] == 0
        brokers.start(nodes[0])
        site.assert_exact(dead_letters=1)
        service.wait_for("healthy", seconds=60)
