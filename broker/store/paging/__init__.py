"""Keeps the middles of deep queues in the page store. lua/segments.lua has the side that is in Redis."""
