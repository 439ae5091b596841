"""What a model is: its config, family, layers and quantisation."""
