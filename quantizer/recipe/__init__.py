"""What the user asked for, and which layers it selects."""
