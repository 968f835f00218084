"""Classes of binned measurements."""
