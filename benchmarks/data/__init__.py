"""Token files through a mixture, beside Grain and Hugging Face datasets."""
