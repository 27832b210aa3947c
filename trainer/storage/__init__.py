"""What is on disk: the run's folder, the checkpoint format, retention and export."""
