"""The Bergomi family: rough, one-factor and mean-reverting rough."""
