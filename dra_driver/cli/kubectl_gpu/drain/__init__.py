"""`kubectl gpu drain`: cordons one GPU, and evicts its pods."""
