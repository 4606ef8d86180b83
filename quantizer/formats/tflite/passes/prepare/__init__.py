"""Changes made before planning. Each `apply` gives a draft and the layers that it changed, or None for no change."""
