"""The calibration in a short form, for a first accelerator. See docs/first-accelerator.md."""
