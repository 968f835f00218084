"""The only code that knows containers: it turns users' arrays, tables and names into checked arrays."""
