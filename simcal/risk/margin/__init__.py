"""Initial margin at the nodes."""
