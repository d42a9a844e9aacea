"""How long a checkpoint pauses training."""
