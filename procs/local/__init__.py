"""Private PostgreSQL and RabbitMQ servers on loopback, for `local` and for the tests."""
