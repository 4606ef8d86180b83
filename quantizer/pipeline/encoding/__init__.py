"""From a weight to its encoded form, in bounded memory."""
