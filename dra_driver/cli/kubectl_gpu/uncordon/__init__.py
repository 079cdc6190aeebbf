"""`kubectl gpu uncordon`: puts a GPU back into service."""
