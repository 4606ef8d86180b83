"""Make a trained model small."""
