"""Pictures, videos and sound as people have them, read from local files. Knows no model."""
