"""A broker for an application's own tests. See docs/testing.rst."""
