"""From a tree to training samples: pairs, judges, splicing and the replay check."""
