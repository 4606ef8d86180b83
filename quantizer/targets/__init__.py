"""What each device accepts, and what that costs."""
