"""A trained classifier: its labels, network, saved form, explanations and export."""
