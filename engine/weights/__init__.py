"""Weight files in every format that we read or write, as checkpoints. `files` imports no torch."""
