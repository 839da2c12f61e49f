"""Every private name of PyTorch that Spotweld uses. Import each from its own module."""
