"""The published methods, one in each file. Each says which statistics it takes from calibration."""
