"""The stages of training a net."""
