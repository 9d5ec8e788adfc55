"""Device memory: allocating it, and reusing it only once the device is done with it."""
