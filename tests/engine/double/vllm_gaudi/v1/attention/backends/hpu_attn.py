class HPUAttentionMetadataV1:
    make_prefill_metadata = None
