"""The ways in which an application drives a model. Each implements `Workload`."""
