"""Making sure that a job means what a plain loop means, and that it repeats. Start with start.py."""
