"""What both sides know of the wire: socket paths, and the code generated from proto/."""
