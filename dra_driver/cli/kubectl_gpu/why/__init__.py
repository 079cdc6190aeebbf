"""`kubectl gpu why`. Only `command` and `reading` talk to the API server; the rest is pure."""
