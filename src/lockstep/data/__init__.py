"""Which samples a step reads, and how they reach the device."""
