"""Exports for runtimes that have only float32 and a fixed set of operations: LiteRT and ONNX."""
