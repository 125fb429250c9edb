"""Running samples on the NPU and measuring the differences. Nothing here gives a status."""
