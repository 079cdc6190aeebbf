"""One H100 whose MIG devices are created on demand."""
