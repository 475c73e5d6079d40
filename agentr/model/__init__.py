"""Loading a transformers model, and attention over prefix trees."""
