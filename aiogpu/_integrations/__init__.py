"""What aiogpu does for other programs that the user runs."""
