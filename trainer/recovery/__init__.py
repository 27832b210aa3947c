"""Outliving a lost rank: its parent, the survivors' checkpoint and the restart; and being on call."""
