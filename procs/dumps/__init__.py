"""From dump files to published messages."""
