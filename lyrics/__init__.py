"""Lyrics as people write and paste them: headings, stanzas, tidying and syllables. No torch, and no score."""
