"""The page's colours, its stylesheet and its script."""

from importlib.resources import files

import gradio as gr

STYLESHEET = (files(__package__) / "studio.css").read_text(encoding="utf-8")
SCRIPT = (files(__package__) / "studio.js").read_text(encoding="utf-8")

# Gradio's own hints, placeholders and orange are too pale to read. These have a contrast of 4.5:1 or more.
THEME = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]).set(
    body_text_color_subdued="*neutral_600",
    body_text_color_subdued_dark="*neutral_300",
    input_placeholder_color="*neutral_500",
    input_placeholder_color_dark="*neutral_400",
    color_accent="*primary_700",
    button_primary_background_fill="*primary_700",
    button_primary_background_fill_dark="*primary_700",
    button_primary_background_fill_hover="*primary_800",
    button_primary_background_fill_hover_dark="*primary_800",
    button_cancel_background_fill="#b91c1c",
    link_text_color="*secondary_700",
    link_text_color_dark="*secondary_400",
)
