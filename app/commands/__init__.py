"""The commands of `yue2-hf`, and the flags that they share."""
