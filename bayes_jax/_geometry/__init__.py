"""The shapes of classes, of their boundaries and of decision regions."""
