"""What the NPU is compared with, and the twins that show how much error rounding can cause."""
