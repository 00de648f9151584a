"""The parts that model.py is built from: weights, embeddings, the softmax and fused operations."""
