"""`kubectl gpu cordon`: keeps new pods off one GPU."""
