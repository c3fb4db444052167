"""One source through the reader, in this process."""

from procs.dumps.events import BadLines
from procs.dumps.options import ImportOptions
from procs.dumps.reader import Reader
from procs.dumps.sources import ImportFiles


def read_source(source, **options):
    """Its good envelopes, and its bad lines."""
    events = []
    reader = Reader(ImportFiles(source.data_type, [source]), ImportOptions(), events.append, **options)
    batches = [batch for _, result in reader.results() for batch in result.batches]
    good = [each for batch in batches for each in batch.envelopes if not each.refusal]
    return good, [line for event in events if isinstance(event, BadLines) for line in event.lines]
