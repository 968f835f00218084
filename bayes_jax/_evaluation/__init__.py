"""How a rule performs, on labeled rows or under the model."""
