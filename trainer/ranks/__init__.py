"""How ranks meet, talk, stop together and fail, and each rank's device and timer."""
