"""The `/v1/videos` API behind `h3gen serve`."""
