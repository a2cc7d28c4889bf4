"""Which rank and job this process is, and which CPUs it has."""
