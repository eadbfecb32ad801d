"""What the schedules of all devices share."""
