"""The only code that knows Redis. docs/redis-layout.rst describes what it keeps there."""
