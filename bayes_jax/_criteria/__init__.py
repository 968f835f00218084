"""Rules for other goals than least risk: Neyman-Pearson, constrained and minimax."""
