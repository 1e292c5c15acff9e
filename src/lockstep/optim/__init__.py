"""One update: optimizers, schedules, and the moving average of the weights. Start with update.py."""
