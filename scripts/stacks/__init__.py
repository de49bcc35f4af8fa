"""Real stacks, each on two empty machines, and the table of what the second had to do."""
