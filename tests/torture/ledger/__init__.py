"""A seeded check that no fault loses, doubles or tears what was receipted."""
