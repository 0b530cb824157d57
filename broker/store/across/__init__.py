"""Work that spans the slots of a cluster."""
