"""The one way in: envelopes from any source become rows. Knows no AMQP and no file format."""
