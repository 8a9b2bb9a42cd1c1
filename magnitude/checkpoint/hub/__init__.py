"""Downloads from the Hugging Face hub into its shared cache."""
