class LoraMask:
    getLoraMask = setLoraMask = None


prompt_attention = None
