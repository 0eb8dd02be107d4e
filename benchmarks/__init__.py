"""`make bench`: this product beside the recipe and delta-rs. docs/performance.md gives the method."""
