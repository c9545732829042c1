"""Ordinary ABC, MIDI and MusicXML."""
