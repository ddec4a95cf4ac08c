"""`wardfed init`: columns → doubts, features → study → text."""
