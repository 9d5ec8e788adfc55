"""The public functions, with their checks of the user's input."""
