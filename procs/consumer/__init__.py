"""One data type's process: receive, batch, write, acknowledge."""
