"""Block formats: their layout, dequantizing and quantizing."""
