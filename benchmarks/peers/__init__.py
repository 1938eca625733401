"""Other engines, each timed in a process of its own."""
