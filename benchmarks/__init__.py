"""`make bench`: this product beside the recipe, delta-rs and PyIceberg. docs/performance.md gives the method."""
