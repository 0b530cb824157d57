"""`hoofbeat migrate`, which moves messages in from another broker."""
