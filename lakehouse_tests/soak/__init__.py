"""`make soak`: racing processes, kills and faults against two simulated databases. docs/guarantees.md describes it."""
