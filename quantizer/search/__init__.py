"""The best model for a goal: the user's budget, or else the default's floor."""
