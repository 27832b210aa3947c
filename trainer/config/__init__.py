"""The trainer's options: from the flags to the values that are resolved, checked and inherited."""
