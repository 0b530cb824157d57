"""Bad and heavy clients, and what they cost a bystander."""
