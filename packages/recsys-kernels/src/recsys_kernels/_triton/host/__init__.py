"""Tables in host memory, and the slots on the device that stand in for some of their rows."""
