"""The TFLite runtime: the methods of its ``Interpreter``, for a model in another process."""
