"""Sharing out each queue's messages among this node's consumers."""
