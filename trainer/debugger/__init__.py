"""`stoker replay`: takes a run to one of its steps again, and shows what happens in that step."""
