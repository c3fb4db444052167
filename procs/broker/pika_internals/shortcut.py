"""Reads ordinary deliveries straight off the wire, at a fifth of pika's cost, and leaves pika the rest."""

import struct
from collections.abc import Callable
from typing import Any

from pika import frame
from pika.adapters.asyncio_connection import AsyncioConnection
from pika.spec import FRAME_BODY, FRAME_HEADER, FRAME_METHOD, Basic, BasicProperties

# Delivery tag, whether it is redelivered, headers, body.
Receiver = Callable[[int, bool, dict[str, Any] | None, bytes], None]

# A frame is its kind, channel and size, then that many bytes, then an end mark.
_START, _OVERHEAD = 7, 8
_PROPERTIES = _START + 12  # in a header frame, after the body's size
_read_method = struct.Struct(">BHIIB").unpack_from  # …, which method, length of the consumer tag
_read_delivery = struct.Struct(">Q?").unpack_from  # delivery tag, redelivered
_read_header = struct.Struct(">BHI4xQH").unpack_from  # …, size of the body, which properties it has
_read_start = struct.Struct(">BHI").unpack_from
_DELIVER, _HAS_HEADERS = Basic.Deliver.INDEX, BasicProperties.FLAG_HEADERS


class ShortcutConnection(AsyncioConnection):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.receivers: dict[int, Receiver] = {}  # by channel number
        # The messages of one import have the same headers, so those are decoded only when they change.
        self._last_properties = b""
        self._last_headers: dict[str, Any] | None = None
        super().__init__(*arguments, **options)

    def abort(self) -> None:
        if not self.is_closed and self._transport:
            self._transport.abort()

    def _close_channels(self, reply_code: int, reply_text: str) -> None:
        # Without pika's basic.cancel: after one, the broker returns what was on its way to us at once, and so
        # ahead of the earlier messages that we hold.
        for channel in self._channels.values():
            channel._consumers.clear()
        super()._close_channels(reply_code, reply_text)

    def _on_data_available(self, data_in: bytes) -> None:
        if not self.receivers:
            return super()._on_data_available(data_in)
        data, at = bytes(self._frame_buffer) + data_in, 0
        self._frame_buffer.clear()
        while at < len(data):
            at, start = self._deliver_whole_messages(data, at), at
            self.bytes_received += at - start  # which pika takes as a heartbeat
            end = at + _OVERHEAD + int.from_bytes(data[at + 3 : at + _START])
            super()._on_data_available(data[at:end])
            at = end
        return None

    def _deliver_whole_messages(self, data: bytes, at: int) -> int:
        """Returns where the first frame starts that is not part of a whole message in three frames."""
        while True:
            try:
                kind, channel, size, method, name_length = _read_method(data, at)
                if kind != FRAME_METHOD or method != _DELIVER:
                    return at
                tag, redelivered = _read_delivery(data, at + _START + 5 + name_length)
                header_at = at + size + _OVERHEAD
                kind, header_channel, size, body_size, properties = _read_header(data, header_at)
                body_at = header_at + size + _OVERHEAD
                body_frame = _read_start(data, body_at)
            except struct.error:
                return at
            end = body_at + body_size + _OVERHEAD
            in_order = kind == FRAME_HEADER and header_channel == channel
            if not in_order or body_frame != (FRAME_BODY, channel, body_size) or end > len(data):
                return at
            headers = self._headers(data, header_at, body_at) if properties & _HAS_HEADERS else None
            self.receivers[channel](tag, redelivered, headers, data[body_at + _START : end - 1])
            at = end

    def _headers(self, data: bytes, start: int, end: int) -> dict[str, Any] | None:
        properties = data[start + _PROPERTIES : end]
        if properties != self._last_properties:
            header: Any
            _, header = frame.decode_frame(data, start)
            self._last_properties, self._last_headers = properties, header.properties.headers
        return self._last_headers

    def _deliver_frame_to_channel(self, value: frame.Frame) -> None:
        if isinstance(value, frame.Header):
            value.decode_error = None  # pika would reject a good record for headers that it cannot read
        super()._deliver_frame_to_channel(value)
