"""`onward doctor`: whether onward keeps its promises on this machine."""
