"""SheetSage2, which writes down the score of a whole mix: the model, and the way from its tokens to a `Score`."""
