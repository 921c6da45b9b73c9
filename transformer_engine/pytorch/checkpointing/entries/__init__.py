"""What stands in a state dict, and how it keeps up with the saves and loads of that dict."""
