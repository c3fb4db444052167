"""Message properties that are encoded once, however many messages carry them."""

from pika.spec import BasicProperties


class SharedProperties(BasicProperties):
    _encoded: bytes | None = None

    def encode(self) -> list[bytes]:
        if self._encoded is None:
            self._encoded = b"".join(super().encode())
        return [self._encoded]
