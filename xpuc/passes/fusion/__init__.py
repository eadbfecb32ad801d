"""Splitting a program into dispatches, each of which becomes one kernel."""
