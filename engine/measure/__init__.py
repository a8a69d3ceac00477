"""The run record, and the times, rates and distances that go into it."""
