"""Samples: reading, generating and splitting them."""
