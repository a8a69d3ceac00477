"""Results as tables, and for `--report` as one self-contained page. `pages` imports the heavy libraries."""
