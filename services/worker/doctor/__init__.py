"""`kvbaton doctor`: whether a machine suits workers, and how pages move between two."""
