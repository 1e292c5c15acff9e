"""The training loop, and all that it calls outside a micro-batch. Start with loop.py."""
