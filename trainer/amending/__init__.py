"""`--amend`: rewrites what a checkpoint says of the data, so that a changed run can go on from it."""
