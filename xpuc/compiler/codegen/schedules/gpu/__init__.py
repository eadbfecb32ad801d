"""Schedules for any GPU."""
