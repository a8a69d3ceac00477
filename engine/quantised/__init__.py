"""A reader for each family of quantised files."""
