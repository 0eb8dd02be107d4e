"""What `init --from` knows: the tables under a folder, and a guess at their columns and keys."""
