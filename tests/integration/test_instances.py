"""More than one instance."""

import pytest

from tests.support.messages import TYPES
from tests.support.waiting import eventually
from tests.support.workload import generate, next_dump


@pytest.mark.parametrize("count", [2, 3])
def test_instances_that_share_the_queues_agree_through_two_dumps_and_a_kill(site, count):
    services = [site.start_another(healthy=False, POSTGRES_BATCH_SIZE=50) for _ in range(count)]
    for service in services:
        service.wait_for("healthy")
    site.slow_down_writes(0.05)
    first = generate(5000, seed=count)

    def finishes(imports):
        site.assert_exact()
        for service in services:
            for kind in TYPES:
                assert (
                    len(service.wait_until(kind, complete=True, shortfall=0, vanished=0)["imports"])
                    == imports
                )

    site.publish_dump(first)
    finishes(imports=1)
    assert all(service.handled() for service in services)

    victim = services.pop()
    handled = victim.handled()
    second = list(next_dump(first, 0.5, seed=1).items())
    site.publish_dump(dict(second[::3]))
    eventually(lambda: victim.handled() > handled)
    assert victim.progress()["totals"]["backlog"]
    victim.kill()
    site.publish_dump(dict(second[1:3]))
    finishes(imports=2)


def test_instances_can_split_the_types(site):
    halves = [site.start_another(DATA_TYPES=",".join(kinds)) for kinds in (TYPES[:2], TYPES[2:])]
    site.publish_dump(generate(1000, seed=1))
    site.assert_exact()
    assert [tuple(service.health()["active_consumers"]) for service in halves] == [TYPES[:2], TYPES[2:]]
