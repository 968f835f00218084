"""Covariances behind one interface: dense, diagonal and spherical, for each class or shared."""
