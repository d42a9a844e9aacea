"""The built-in sinks. Each is a frozen description, and opens nothing before its first event."""
