"""Users' tables and names, turned into arrays and checked."""
