"""What stands for a module's state in a state dict."""
