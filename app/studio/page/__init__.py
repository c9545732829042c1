"""The page's panels, each with its fields and its event handlers. `layout.Page` puts them together."""
