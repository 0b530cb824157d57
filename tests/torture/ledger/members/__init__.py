"""Runs the ledger on a group of members, each with a network namespace and a disk of its own."""
