"""The page of `yue2-hf studio`. Only `page/` and `serving` need Gradio."""
