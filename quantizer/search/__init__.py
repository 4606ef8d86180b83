"""The smallest model within a budget."""
