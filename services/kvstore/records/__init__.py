"""The metadata store: durable records on SQLite or Valkey."""
