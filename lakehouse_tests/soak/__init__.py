"""`make soak`: racing processes, kills and faults against a simulated source. docs/guarantees.md describes it."""
