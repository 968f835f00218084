"""How far apart two classes are: the Chernoff function, and contour integrals of it."""
