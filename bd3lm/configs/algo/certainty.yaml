name: certainty
entropy_weight: 2.0
temperature: 0.5  # Of the distribution whose entropy is lowered.
