"""The trainer's options, and the cadences and schedules that they spell."""
