"""Files and messages, as operators write them, into checked column batches."""
