"""The plugin for SGLang."""
