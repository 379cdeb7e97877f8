"""A real-world scenario model that replays the moves of a history of spots and surfaces."""
