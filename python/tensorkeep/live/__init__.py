"""Registered objects: capturing their state, and putting a saved state back into them."""
