"""What is on disk: the run's folder, the checkpoint format, the catalogue, retention and going back."""
