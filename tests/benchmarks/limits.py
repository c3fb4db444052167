"""The two limits: how fast the broker hands messages over, and how fast PostgreSQL takes finished rows."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import pika

from tests.support.messages import encode, file_complete
from tests.support.site import PERSISTENT
from tests.support.waiting import eventually

_PREFETCH = 6000  # the service's own window


def in_processes(work, jobs):
    """Each job's result. They start together, and a fork needs nothing pickled."""
    context = multiprocessing.get_context("fork")
    results, barrier = context.Queue(), context.Barrier(len(jobs))
    processes = [context.Process(target=lambda job=job: results.put(work(job, barrier.wait))) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert process.exitcode == 0
    return [results.get() for _ in jobs]


def span(times):
    return max(end for _, end in times) - min(start for start, _ in times)


def fill(site, load):
    """Plain pika publishing, unconfirmed. Returns the seconds until the last message is in its queue."""

    def publish(kind, wait_for_the_others):
        properties = pika.BasicProperties(**PERSISTENT)
        with site.channel() as channel:
            wait_for_the_others()
            started = time.monotonic()
            for body in load.bodies(kind):
                channel.basic_publish(site.exchange(kind), "", body, properties)
            channel.confirm_delivery()
            if load.announced:
                marker = encode(file_complete(load.announced[kind]))
                channel.basic_publish(site.exchange(kind), "", marker, properties)
        return started, time.monotonic()

    site.declare()
    return span(in_processes(publish, list(load.counts)))


def only_acknowledge(site, load):
    def consume(kind, wait_for_the_others):
        def receive(channel, method, _properties, _body):
            if method.delivery_tag % 1000 == 0 or method.delivery_tag > load.counts[kind]:
                channel.basic_ack(method.delivery_tag, multiple=True)
            if method.delivery_tag > load.counts[kind]:
                channel.stop_consuming()

        with site.channel() as channel:
            channel.basic_qos(prefetch_count=_PREFETCH)
            wait_for_the_others()
            started = time.monotonic()
            channel.basic_consume(site.queue(kind), receive)
            channel.start_consuming()
            return started, time.monotonic()

    seconds = span(in_processes(consume, list(load.counts)))
    eventually(lambda: not any(site.look_at(site.queue(kind)).message_count for kind in load.counts))
    return seconds


def plain_copy(site, load):
    def copy(path):
        with site.connect() as db, path.open("rb") as file, db.cursor().copy(file.readline()) as stream:
            while block := file.read(2**17):
                stream.write(block)

    # Slowest first, so that the two connections finish together.
    files = sorted(
        load.folder.glob("*.copy"),
        key=lambda p: -p.stat().st_size * (3 if "ships" in p.name or "links" in p.name else 1),
    )
    started = time.monotonic()
    with ThreadPoolExecutor(2) as connections:
        list(connections.map(copy, files))
    seconds = time.monotonic() - started
    load.check(site)
    return seconds
