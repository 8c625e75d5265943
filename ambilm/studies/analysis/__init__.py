"""A study's scores, and the scaling laws fitted to them."""
