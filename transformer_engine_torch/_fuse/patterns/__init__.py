"""The patterns. Each looks at one node, and may put a step of a plan in its place; table.py lists them."""
