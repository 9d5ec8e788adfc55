"""`aiogpu.trace`: a timeline of the device's work."""
