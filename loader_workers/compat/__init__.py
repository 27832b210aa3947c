"""Every use of another library's private parts. tests/loader_workers/compat fails when one changes."""
