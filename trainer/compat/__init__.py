"""Every use of another library's private parts. tests/trainer/compat fails when one changes."""
