"""The `exact` strategy: every rank holds the whole model, and gradients are summed along one fixed tree."""
