"""Networks in one file, as ComfyUI and the makers of models publish them."""
