"""Language models that predict the next token: recognizing one, and running it as its runtime does."""
