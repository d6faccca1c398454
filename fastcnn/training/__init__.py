"""From texts and labels to a trained model, and measures of how well it does."""
