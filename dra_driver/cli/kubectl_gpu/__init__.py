"""`kubectl gpu`: the cluster's GPUs, from a laptop. It needs neither Linux nor root."""
