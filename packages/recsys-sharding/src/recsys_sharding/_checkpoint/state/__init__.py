"""What a checkpoint stores of a training job, and how that is restored under another sharding."""
