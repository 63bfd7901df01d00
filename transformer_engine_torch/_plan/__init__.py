"""Plans: short lists of nodes over numbered tensor slots, each run as one autograd node."""
