"""What runs between steps, each on its cadence: validation, hooks, reports and saving."""
