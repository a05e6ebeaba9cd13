"""What the rules must know of a whole project. Every analysis reads the one `ProjectIndex`."""
