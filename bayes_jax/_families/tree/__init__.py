"""Classes whose columns depend on each other along a tree."""
