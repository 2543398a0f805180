"""The image ops, which `warpsmith.image` exports."""
