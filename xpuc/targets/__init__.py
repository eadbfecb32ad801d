"""What a device can do, as data: profiles, Intel's families, and tuned tiles."""
