"""The write side: sources, engine, workers, model scheduling and the command line."""
