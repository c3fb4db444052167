"""The processes: the service, the commands and the embedded servers."""
