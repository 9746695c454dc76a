"""What the write side publishes: one module for each result, with its keys and how to read them."""
