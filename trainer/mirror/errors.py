"""The two ways in which a mirror fails. Only `Unreachable` is worth waiting for."""

from loader_workers import StokerError


class Unreachable(StokerError):
    """The store gave an error or no answer."""


class NoAnswer(Unreachable):
    """The store process was ended, because the store had been silent for too long."""


class Refused(StokerError):
    """The URL cannot be used as it was given, or what it holds must not be overwritten."""
