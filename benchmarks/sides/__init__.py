"""The trainers that are compared. Each runs in a process of its own, with what its environment has."""
