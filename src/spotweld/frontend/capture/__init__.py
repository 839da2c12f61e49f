"""Records a function's ATen ops on fake tensors, with eager's formulas and strides."""
