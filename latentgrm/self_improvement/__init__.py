"""A model improves on its own samples: sample, vote, build pairs, train, score."""
