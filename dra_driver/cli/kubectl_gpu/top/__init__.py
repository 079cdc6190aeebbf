"""`kubectl gpu top`: what is offered, allocated and used. It only looks."""
