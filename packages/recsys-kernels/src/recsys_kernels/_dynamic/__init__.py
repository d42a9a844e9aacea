"""Dynamic tables, which map any int64 id to a row of its own."""
