"""What knows of DTensor and FSDP2."""
