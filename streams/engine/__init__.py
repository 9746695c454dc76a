"""The engine: column batches in, sharded state out. It knows nothing of Kafka."""
