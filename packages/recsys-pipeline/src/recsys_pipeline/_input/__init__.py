"""From the caller's iterator to batches on the device, in step on every rank."""
