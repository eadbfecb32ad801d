"""Schedules for Intel's matrix unit, XMX."""
