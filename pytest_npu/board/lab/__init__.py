"""Boards in a labgrid lab: leased, powered, flashed and booted.

Import nothing here: the watchdog runs as a module of this package, and must start quickly.
"""
