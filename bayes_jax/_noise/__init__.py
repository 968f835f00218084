"""How an observed row differs from the true one. Each kind has a file, with its constructors."""
