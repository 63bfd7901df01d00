"""DTensor, FSDP2, ZeRO-3 and the collective GEMMs."""
