"""The models, transforms and reports of the image recipes. Like the recipes, they use only public names."""
