"""How far a file has been dealt with, although its tasks end in any order and its split lines come late."""

from msgspec import structs

from db.model.imports import Checkpoint
from procs.dumps.dump_file import DataBlock

_NOTHING = Checkpoint(0, 0)


class Checkpoints:
    """Is told of each task's end, in the order in which the tasks began."""

    def __init__(self, start: Checkpoint | None) -> None:
        self.reached = start
        self._in_order = start or _NOTHING
        self._split = _NOTHING  # only its counts matter

    def count(self, records: int, bad_lines: int, unreadable: int, *, were_split: bool) -> None:
        counted = Checkpoint(0, 0, records, bad_lines, unreadable)
        if were_split:
            self._split = _adding(self._split, counted)
        else:
            self._in_order = _adding(self._in_order, counted)

    def after(self, data: DataBlock, offset: int, lines: int) -> Checkpoint:
        """One for the line that begins at that offset. It is reached once no split line before it waits."""
        return structs.replace(
            self._in_order,
            offset=offset,
            lines=lines,
            block_offset=data.offset,
            hash_so_far=data.hash_so_far,
            block=data.block.place if offset >= data.offset else None,
        )

    def reach(self, checkpoint: Checkpoint) -> None:
        self.reached = _adding(checkpoint, self._split)


def _adding(checkpoint: Checkpoint, counted: Checkpoint) -> Checkpoint:
    return structs.replace(
        checkpoint,
        records=checkpoint.records + counted.records,
        bad_lines=checkpoint.bad_lines + counted.bad_lines,
        unreadable=checkpoint.unreadable + counted.unreadable,
    )
