"""The built-in sinks. Each is an immutable value, and opens nothing before its first event."""
