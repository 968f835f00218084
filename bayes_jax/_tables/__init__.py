"""Tables in files: their readers, and what their columns hold. They need the extra `tables`."""
