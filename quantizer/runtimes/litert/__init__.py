"""The engine "litert": the real runtime, in a child process, since a bad model can crash it."""
