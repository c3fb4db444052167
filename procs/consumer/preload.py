"""Imported by the fork server alone, so that each consumer starts with its code loaded and shared."""

import gc
import signal

from db.model.data_types import QUEUE_TYPES
from db.model.records import record_mapper
from procs.consumer.consumer import SIGNALS

for _data_type in QUEUE_TYPES.values():
    record_mapper(_data_type)

# Held back until a consumer has its handlers. The fork server itself ends with the parent.
signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
gc.freeze()
gc.set_threshold(100_000)  # a batch makes many objects and no cycles
