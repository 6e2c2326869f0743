"""What a Hugging Face model configuration means for the ops. transformers itself is not needed."""
