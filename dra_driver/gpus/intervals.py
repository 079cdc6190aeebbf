"""The lengths of a time slice, in nvidia-smi's order. Apart, so that configs need no Linux."""

DEFAULT = "Default"
INTERVALS = (DEFAULT, "Short", "Medium", "Long")
