"""Backs up and restores Redis and the page store together. docs/backup.rst is the manual."""
