"""Long runs that check recovery from injected faults, and look for leaks."""
