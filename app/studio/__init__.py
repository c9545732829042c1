"""The page of `yue2-hf studio`. Only `layout` and `serving` need Gradio."""
