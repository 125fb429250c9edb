"""Boards: their profiles, the links that run commands on them, and their power and flashing."""
