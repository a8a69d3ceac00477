"""Reading images, video and audio from the local files that people have. Nothing here knows a model."""
