"""From a tree to training samples: find a path's first error, splice a recovery onto it, and replay the result."""
