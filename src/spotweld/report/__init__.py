"""Shows users what the compiler did."""
