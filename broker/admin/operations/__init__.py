"""What operators can see and do. Each HTTP face is a thin layer on these."""
