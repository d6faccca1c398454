"""A trained model as arrays: prediction, explanations, metrics and its saved form. Numpy only."""
