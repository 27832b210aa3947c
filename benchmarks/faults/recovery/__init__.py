"""What a killed rank costs a run, measured from outside the trainer."""
