"""The ``.tflite`` file format: reading, editing and building such files."""
