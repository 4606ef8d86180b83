"""The workload of a language model that predicts the next token, run as its runtime does."""
